from cvops.backends.onnx import traced_in_float32
from cvops.registry.onnx import lowerings

lowerings.update(masked_conv2d=traced_in_float32("masked_conv2d"))
