from cvops.backends.onnx import traced_in_float32
from cvops.registry.onnx import lowerings

lowerings.update({op: traced_in_float32(op) for op in ("sigmoid_focal_loss", "softmax_focal_loss")})
