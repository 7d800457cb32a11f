"""mmcv's ops export as standard operators, or with `--add mmcv-onnx` as mmcv's own nodes."""

import json
from importlib.util import find_spec

import pytest

import cvops.compat

pytestmark = pytest.mark.skipif(
    not (find_spec("mmcv") and find_spec("onnx")), reason='needs the "mmdet" and "test" extras'
)

START = """
import json, onnx, torch, cvops.compat
from mmcv import ops
from cvops.testing import record_kernels

def nodes(layer, *inputs, **options):
    torch.onnx.export(layer.eval(), inputs, "model.onnx", **options)
    return onnx.load("model.onnx").graph.node

def foreign(*args, **options):
    found = (x for x in nodes(*args, **options) if x.domain)
    values = onnx.helper.get_attribute_value
    return {x.op_type: {a.name: values(a) for a in x.attribute} for x in found}

class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
    def forward(self, *args):
        return self.function(*args)

maps, rois = torch.randn(1, 4, 6, 6), torch.tensor([[0, 0.4, 0.3, 3.3, 2.6]])
old = {"dynamo": False} if torch.__version__ >= "2.5" else {}
"""


@pytest.fixture
def run(run_python, tmp_path):
    def running(program, *options):
        (tmp_path / "program.py").write_text(START + program)
        return run_python(["-m", "cvops", "run", *options, "program.py"]).stdout

    return running


def test_without_the_option_every_node_is_standard(run):
    run("""
assert not foreign(ops.CARAFE(3, 1, 1), maps, torch.rand(1, 9, 6, 6), opset_version=11, **old)
written = nodes(ops.DeformConv2dPack(4, 2, 3), maps, opset_version=19, **old)
assert "DeformConv" in [x.op_type for x in written]
""")


def test_with_it_they_are_mmcvs_and_can_be_swapped_as_mmdeploy_does(run):
    program = """
boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5]])
found = {}
for layer, *inputs in [
    (ops.ModulatedDeformConv2dPack(4, 2, 3, 2, 1), maps),
    (ops.PrRoIPool((2, 3), 0.5), maps, rois),
    (Calling(ops.rotated_feature_align), maps, torch.rand(1, 6, 6, 5)),
    (Calling(lambda *args: ops.soft_nms(*args, 0.5)), boxes, torch.rand(2)),
]:
    found |= foreign(layer, *inputs, opset_version=11)
print(json.dumps(found))

assert not foreign(cvops.PrRoIPool(2), maps, rois, opset_version=17)
ops.roi_align.__self__.symbolic = lambda g, input, rois, *_: g.op("mine::Align", input, rois)
assert foreign(ops.RoIAlign(2), maps, rois, opset_version=11) == {"Align": {}}

with record_kernels() as calls:
    pooled = ops.roi_align(maps.requires_grad_(), rois, output_size=2)
assert [x.op for x in calls] == ["roi_align"] and pooled.requires_grad
assert torch.equal(pooled, cvops.roi_align(maps, rois, 2))
"""
    found = json.loads(run(program, "--add", "mmcv-onnx").splitlines()[-1])
    assert found["MMCVModulatedDeformConv2d"]["stride"] == [2, 2]
    assert found["PrRoIPool"] == {"pooled_height": 2, "pooled_width": 3, "spatial_scale": 0.5}
    assert found["MMCVRotatedFeatureAlign"] == {"points": 1, "spatial_scale": 0.125}
    assert found["SoftNonMaxSuppression"]["iou_threshold"] == 0.5


def test_it_may_be_added_after_mmcv_is_imported(run):
    run("""
cvops.compat.install(add=["mmcv-onnx"])
assert "MMCVPSAMask" in foreign(ops.PSAMask("collect", (2, 2)), maps, opset_version=11)
assert cvops.psa_mask.__module__.startswith("cvops.ops")
""")


def test_an_unknown_hook_is_named():
    with pytest.raises(ValueError, match=r"add is \['onnx'\]; expected .*mmcv-onnx"):
        cvops.compat.install(add=["onnx"])
