"""Exported sparse layers, on other sites than those that they were exported with."""

import contextlib

import pytest
import torch
from scenes import either_form, on_the_cpu, scattered
from torch import nn

import cvops
from cvops.compat import spconv

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


class EveryKind(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.make_tensor = lambda *x: form.SparseConvTensor(*x, (5, 6, 7), 2)
        self.stem = form.SparseSequential(
            form.SubMConv3d(3, 4, 2, indice_key="fine"), nn.BatchNorm1d(4), nn.ReLU()
        )
        self.unkeyed = form.SparseSequential(*(form.SubMConv3d(4, 4, 2) for _ in range(2)))
        self.hourglass = form.SparseSequential(
            form.SparseConv3d(4, 4, 2, 2, 1, groups=2, indice_key="down"),
            form.SubMConv3d(4, 4, 1, groups=2),
            form.SparseInverseConv3d(4, 4, 2, indice_key="down"),
            form.SubMConv3d(4, 4, 2, indice_key="fine"),
        )
        self.pools = form.SparseSequential(
            form.SparseMaxPool3d(2, 1),
            form.SparseAvgPool3d(2, 2),
            form.SparseConvTranspose3d(4, 2, 2, 2),
        )
        self.onto, self.whole = cvops.SparseConvOnto(3, 4, 2, 2), form.SparseGlobalAvgPool()

    def forward(self, features, indices):
        x = self.stem(self.make_tensor(features, indices))
        y = self.hourglass(x) + self.unkeyed(x)
        pooled = self.pools(y)
        return y.features, pooled.indices, pooled.dense(), self.onto(y, x).features, self.whole(y)


def assert_same_on_other_sites(run, model):
    """The example had no site twice, which the second of these inputs has."""
    sites = scattered(on_the_cpu, share=0.6).indices
    for indices in sites, torch.cat([sites[:30], sites[:20]]), sites[:1], sites[:0]:
        features = torch.randn(len(indices), 3)
        torch.testing.assert_close(run(features, indices), model(features, indices))


@pytest.mark.parametrize(
    ("dynamo", "as_nodes"),
    [
        (False, True),
        (False, False),
        pytest.param(True, True, marks=pytest.mark.slow),
        pytest.param(True, False, marks=pytest.mark.slow),
    ],
)
@either_form
def test_in_onnxruntime(form, dynamo, as_nodes, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, example, file = EveryKind(form).eval(), scattered(on_the_cpu), tmp_path / "model.onnx"
    names, rows = ["features", "indices"], {0: torch.export.Dim("rows")}
    if dynamo:
        pytest.importorskip("onnxscript")
        sizes = {"dynamic_shapes": (rows, rows)}
    else:
        sizes = {"dynamic_axes": {name: {0: "rows"} for name in names}, "opset_version": 20}
    with torch.no_grad(), cvops.use_onnx_nodes() if as_nodes else contextlib.nullcontext():
        inputs = example.features.detach(), example.indices
        torch.onnx.export(model, inputs, file, input_names=names, dynamo=dynamo, **sizes)
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(str(cvops.library_path("onnxruntime")))
    session = onnxruntime.InferenceSession(file, settings)

    def run(*inputs):
        arrays = session.run(None, {name: x.numpy() for name, x in zip(names, inputs)})
        return tuple(map(torch.from_numpy, arrays))

    assert_same_on_other_sites(run, model)


@pytest.mark.slow
def test_an_aotinductor_package(tmp_path):
    model, example = EveryKind(spconv).eval(), scattered(on_the_cpu)
    inputs, rows = (example.features.detach(), example.indices), {0: torch.export.Dim("rows")}
    with torch.no_grad():
        program = torch.export.export(model, inputs, dynamic_shapes=(rows, rows))
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/a.pt2")
    assert_same_on_other_sites(torch._inductor.aoti_load_package(path), model)
