"""The projects' own code is not ours to copy, so a mock project is added to the known versions."""

import importlib
import pickle

import pytest
import torch
from support import every_real_device, needs_torch

import cvops.compat
from cvops.compat._adapters.images import detectors
from cvops.testing import record_kernels
from cvops.testing.devices import backends_for

SAMPLER = """
    import torch.nn.functional as F

    def _bilinear_grid_sample(image, grid):
        return F.grid_sample(image, grid, align_corners=False)
"""
PROJECT = """
    from functools import partial
    import torch

    def reference(value, sizes, locations, weights, points, sample):
        batch, _, heads, channels = value.shape
        maps = value.split([h * w for h, w in sizes], 1)
        samples = [
            sample(
                pixels.permute(0, 2, 3, 1).reshape(-1, channels, *size),
                2 * grid.transpose(1, 2).flatten(0, 1) - 1,
            )
            for pixels, size, grid in zip(maps, sizes, locations.split(points, 3))
        ]
        terms = torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1)[:, None]
        return terms.sum(3).reshape(batch, heads * channels, -1).transpose(1, 2)

    def deformable_attention_core_func(value, sizes, locations, weights):
        merged = locations.flatten(3, 4), weights.flatten(3)
        return reference(value, sizes, *merged, locations.shape[4], _bilinear_grid_sample)

    def deformable_attention_core_func_v2(
        value, sizes, locations, weights, points, method="default"
    ):
        if not isinstance(value, torch.Tensor):
            value = torch.cat(value, 3).permute(0, 3, 1, 2)
        nearest = partial(torch.nn.functional.grid_sample, mode="nearest", align_corners=False)
        sample = _bilinear_grid_sample if method == "default" else nearest
        return reference(value, sizes, locations, weights, points, sample)

    def multi_scale_deformable_attn_pytorch(value, sizes, locations, weights):
        points = locations.shape[3] // len(sizes)
        return reference(value, sizes, locations, weights, points, _bilinear_grid_sample)

    def ms_deform_attn_core_pytorch(
        value, sizes, locations, weights, value_spatial_shapes_hw=None,
        grid_sample=_bilinear_grid_sample,
    ):
        value, sizes = value.permute(0, 3, 1, 2), value_spatial_shapes_hw or sizes.tolist()
        return reference(
            value, sizes, locations.flatten(3, 4), weights, locations.shape[4], grid_sample
        )
"""
D_FINE, RFDETR = "src.zoo.dfine.utils", "rfdetr.models.ops.functions.ms_deform_attn_func"
V2 = "deformable_attention_core_func_v2"
SIZES, UNEVEN = [[6, 5], [3, 4], [2, 1]], [2, 6, 1]


def by_level(points):
    return points.unflatten(3, (3, 3))


def levels(value):
    return value.permute(0, 2, 3, 1).split([h * w for h, w in SIZES], 3)


def rfdetr_arguments(value, locations, weights):
    return value.permute(0, 2, 3, 1).contiguous(), torch.tensor(SIZES), by_level(locations), weights


FORMS = {
    "RT-DETR": (
        "src.zoo.rtdetr.utils",
        "deformable_attention_core_func",
        lambda v, x, w: (v, SIZES, by_level(x), by_level(w)),
    ),
    "RT-DETRv2": ("src.zoo.rtdetr.utils", V2, lambda v, x, w: (v, SIZES, x, w, [3, 3, 3])),
    "D-FINE": (D_FINE, V2, lambda v, x, w: (levels(v), SIZES, x, w, UNEVEN)),
    "separate levels": (
        "engine.deim.utils",
        V2,
        lambda v, x, w: ([each.contiguous() for each in levels(v)], SIZES, x, w, UNEVEN),
    ),
    "reordered levels": (
        D_FINE,
        V2,
        lambda v, x, w: (levels(v)[::-1], SIZES[::-1], x, w, UNEVEN),
    ),
    "ultralytics": (
        "ultralytics.nn.modules.utils",
        "multi_scale_deformable_attn_pytorch",
        lambda v, x, w: (v, SIZES, x, w),
    ),
    "rfdetr": (RFDETR, "ms_deform_attn_core_pytorch", rfdetr_arguments),
    "rfdetr with a list": (
        RFDETR,
        "ms_deform_attn_core_pytorch",
        lambda v, x, w: (*rfdetr_arguments(v, x, w), SIZES),
    ),
}


@pytest.fixture
def load(project, monkeypatch):
    """Imports the mock under a name, after an edit if one is given."""

    def load(name, old="", new=""):
        texts = {
            "samplers": [SAMPLER],
            name: ["from samplers import _bilinear_grid_sample", PROJECT],
        }
        for module, parts in texts.items():
            path = project.write(module, *parts)
            for function, known in detectors._KNOWN.items():
                if f"def {function}(" in parts[-1]:
                    digest = cvops.compat.fingerprint(path, [function])
                    monkeypatch.setitem(detectors._KNOWN, function, known | {digest})
            project.write(module, *(part.replace(old, new) for part in parts))
        return importlib.import_module(name)

    return load


def inputs(device="cpu", dtype=torch.float32):
    value = torch.randn(2, 44, 4, 8, device=device).to(dtype)
    locations = torch.rand(2, 7, 4, 9, 2, device=device) * 1.4 - 0.2
    weights = torch.randn(2, 7, 4, 9, device=device).softmax(3)
    return [each.requires_grad_() for each in (value, locations, weights)]


@every_real_device
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_results_and_gradients_are_the_originals(load, form, autocast, device):
    if backends_for(device) == ["python"]:
        pytest.skip("the original runs where cvops has no native kernel")
    module, name, arguments = FORMS[form]
    function = getattr(load(module), name)
    dtype = torch.get_autocast_dtype(device) if autocast else torch.float32
    leaves = inputs(device, dtype)

    def run(function):
        with record_kernels() as calls:
            with torch.autocast(device, enabled=autocast):
                with torch.inference_mode():  # What this call keeps must serve training too.
                    inferred = function(*arguments(*(each.detach() for each in leaves)))
                output = function(*arguments(*leaves))
            return calls, [inferred, output, *torch.autograd.grad(output.sin().sum(), leaves)]

    calls, actual = run(function)
    assert [call.backend for call in calls] == [backends_for(device)[0]] * 3
    for ours, theirs in zip(actual, run(function.__wrapped__)[1]):
        tolerance = torch.finfo(dtype).eps * (4 if autocast else 32) * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_forward_derivatives_reach_every_level(load):
    function, (value, locations, weights) = getattr(load(D_FINE), V2), inputs()
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(value.detach(), value.detach())
        output = function(levels(dual), SIZES, locations, weights, UNEVEN)
        torch.testing.assert_close(*torch.autograd.forward_ad.unpack_dual(output))  # It is linear.


@pytest.mark.parametrize(
    ("form", "keywords", "reason"),
    [
        ("D-FINE", {"method": "discrete"}, "its method is 'discrete'"),
        (
            "rfdetr",
            {"grid_sample": lambda x, grid: torch.grid_sampler(x, grid, 0, 1, False)},
            "a sampler that cvops does not know",
        ),
    ],
)
def test_other_sampling_is_declined(load, project, form, keywords, reason):
    module, name, arguments = FORMS[form]
    function, given = getattr(load(module), name), arguments(*inputs())
    with record_kernels() as calls:
        assert torch.equal(function(*given, **keywords), function.__wrapped__(*given, **keywords))
    [(subject, why)] = project.declined()
    assert (calls, subject) == ([], f"{module}.{name}") and reason in why


def test_rfdetrs_own_sampler_is_accepted(load):
    module = load(RFDETR)
    with record_kernels() as calls:
        arguments = rfdetr_arguments(*inputs())
        module.ms_deform_attn_core_pytorch(*arguments, grid_sample=module._bilinear_grid_sample)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("D-FINE", "terms.sum(3)", "terms.mean(3)"),
        ("D-FINE", 'method="default"', 'method="discrete"'),
        ("ultralytics", "2 * grid", "3 * grid"),
        ("rfdetr", "grid, align_corners=False", "grid, align_corners=True"),  # in the sampler
    ],
)
def test_an_edited_copy_is_left_alone(load, project, form, old, new):
    module, name, arguments = FORMS[form]
    with record_kernels() as calls:
        getattr(load(module, old, new), name)(*arguments(*inputs()))
    assert not calls
    assert any("does not know this version" in why for _, why in project.declined())


def test_a_model_that_holds_the_function_pickles(load):
    function = getattr(load(D_FINE), V2)
    assert pickle.loads(pickle.dumps(function)) is function
    assert b"cvops" not in pickle.dumps(function)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value, locations, weights):
        return self.function(levels(value), SIZES, locations, weights, UNEVEN)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("store", [torch.jit.trace, torch.export.export], ids=["trace", "export"])
def test_a_recorded_model_needs_no_cvops(load, store):
    model = Model(getattr(load(D_FINE), V2))
    recorded = store(model, tuple(inputs()))
    assert "grid_sampler" in str(recorded.graph) and "cvops" not in str(recorded.graph)


@needs_torch("2.6", "the exporter to ONNX is another")
@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_export_to_onnx(load, tmp_path, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, given = Model(getattr(load(D_FINE), V2)).eval(), tuple(x.detach() for x in inputs())
    torch.onnx.export(model, given, tmp_path / "a.onnx", dynamo=dynamo, opset_version=18)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    [output] = session.run(None, {x.name: y.numpy() for x, y in zip(session.get_inputs(), given)})
    torch.testing.assert_close(torch.from_numpy(output), model(*given))


@needs_torch("2.9", "the exporter to ONNX is another")
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export_with_cvops_nodes_keeps_the_levels_dynamic(load, tmp_path, dynamo):
    onnxruntime, function = pytest.importorskip("onnxruntime"), getattr(load(D_FINE), V2)

    class OnMaps(torch.nn.Module):
        def forward(self, maps, locations, weights):
            pyramid = maps, maps[..., :3, :], maps[..., :2]
            sizes = [x.shape[3:] for x in pyramid]
            return function([x.flatten(3) for x in pyramid], sizes, locations, weights, UNEVEN)

    path, names = tmp_path / "a.onnx", ["maps", "locations", "weights"]
    points = [x.detach() for x in inputs()[1:]]
    given, others = ((torch.randn(2, 4, 8, *size), *points) for size in [(6, 5), (9, 7)])
    if dynamo:
        axes = {"dynamic_shapes": (dict.fromkeys([3, 4], torch.export.Dim.DYNAMIC), None, None)}
    else:
        axes = {"dynamic_axes": {"maps": {3: "height", 4: "width"}}}
    with cvops.use_onnx_nodes():
        torch.onnx.export(OnMaps().eval(), given, path, input_names=names, dynamo=dynamo, **axes)
    assert b"ms_deform_attn" in path.read_bytes() and b"GridSample" not in path.read_bytes()
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(cvops.library_path("onnxruntime"))
    feeds = {name: x.numpy() for name, x in zip(names, others)}
    [output] = onnxruntime.InferenceSession(path, settings).run(None, feeds)
    torch.testing.assert_close(torch.from_numpy(output), OnMaps()(*others))


@pytest.mark.slow
def test_a_compiled_model_runs_on_cvops_in_one_graph(load):
    model, given = Model(getattr(load(D_FINE), V2)), inputs()
    with record_kernels() as calls:
        output = torch.compile(model, fullgraph=True, backend="aot_eager")(*given)
    assert [call.backend for call in calls] == ["cpu"]
    torch.testing.assert_close(output, model(*given))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_graph_captures_it(load):
    model, given = Model(getattr(load(D_FINE), V2)), [each.detach() for each in inputs("cuda")]
    model(*given)
    with record_kernels() as calls, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(*given)
    given[0].normal_()
    graph.replay()
    assert [call.backend for call in calls] == ["cuda"]
    torch.testing.assert_close(output, model(*given))
