"""Every public function and layer as a user calls it: the code around an operator can fail too."""

import inspect
import io
from contextlib import nullcontext

import pytest
import torch
from calls import CALLS, WITHOUT_A_CALL
from support import every_real_device, map_tensors, needs_torch, only_if, slow, some

import cvops

every_call = pytest.mark.parametrize("name", CALLS)


def tensors_of(results):
    return some([results] if isinstance(results, torch.Tensor) else results)


def inputs_of(name, device, count=3, dtype=torch.float32):
    def convert(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return tuple(map_tensors(convert, CALLS[name].inputs(count)))


def module_of(name, device, dtype=torch.float32):
    """With no parameter left at zero, so that every one matters."""
    module = CALLS[name].module()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.to(device, dtype).eval()


def assert_same(actual, expected):
    for got, wanted in zip(tensors_of(actual), tensors_of(expected), strict=True):
        torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=2e-3, atol=2e-3)


def test_every_function_has_a_call():
    functions = {name for name in cvops.__all__ if inspect.isfunction(getattr(cvops, name))}
    assert functions - WITHOUT_A_CALL <= set(CALLS)


@every_call
@every_real_device
@pytest.mark.parametrize("backend", ["auto", "python"])
@only_if(lambda name: not name.startswith(("dcnv3.", "dcnv4.")))  # which end in torch's Linear
def test_no_result_is_a_view(name, device, backend):
    """A project's own autograd Function may return it, and then edit it in place."""
    inputs = inputs_of(name, device)
    with cvops.use_backend(backend), torch.no_grad():
        results = tensors_of(module_of(name, device)(*inputs))
    assert not any(each._is_view() for each in results)


@every_call
@every_real_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@only_if(lambda name, dtype: name != "dcnv3.DCNv3" or dtype.itemsize > 2)  # torch's LayerNorm fails
def test_any_dtype_under_either_autocast(name, device, dtype):
    if name in ("SAConv2d", "point_sample") and dtype.itemsize == 2 and torch.__version__ < "2.11":
        pytest.skip("older releases of torch lack 16-bit kernels that this calls")
    module, inputs = module_of(name, device, dtype), inputs_of(name, device, dtype=dtype)
    expected = tensors_of(module(*inputs))
    for lowest in torch.float16, torch.bfloat16:
        with torch.autocast(device, lowest):
            results = tensors_of(module(*inputs))
        assert [x.shape for x in results] == [x.shape for x in expected]
        if dtype == torch.float64:
            torch.testing.assert_close(results, expected)


@every_call
def test_a_misspelt_keyword_is_refused(name):
    module, inputs = module_of(name, "cpu"), inputs_of(name, "cpu")
    with pytest.raises(TypeError, match="misspelt"):
        getattr(module, "function", module)(*inputs, misspelt=1)
    if not hasattr(module, "function"):
        with pytest.raises(TypeError, match="misspelt"):
            CALLS[name].module(misspelt=1)


@every_call
@needs_torch("2.9", "most views need to know whether a size is 0 or 1")
def test_one_whole_graph_with_dynamic_sizes_and_options(name, fresh_compiler):
    module = module_of(name, "cpu")
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
    for count in 3, 5:
        inputs = inputs_of(name, "cpu", count)
        assert_same(compiled(*inputs), module(*inputs))


@every_call
@needs_torch("2.9", "most views need to know whether a size is 0 or 1")
def test_it_exports(name):
    module, inputs = module_of(name, "cpu"), inputs_of(name, "cpu")
    assert_same(torch.export.export(module, inputs).module()(*inputs), module(*inputs))


@every_call
@every_real_device
@only_if(lambda name: CALLS[name].has_onnx_form)
@needs_torch("2.5", "the exporter has no `dynamo` argument")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prefers_nodes", [False, pytest.param(True, marks=slow)])
def test_onnx_at_another_size(name, device, prefers_nodes, monkeypatch):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module, file = module_of(name, device), io.BytesIO()
    inputs, others = inputs_of(name, device, 3), inputs_of(name, device, 5)
    pairs = {f"x{i}": x for i, x in enumerate(zip(inputs, others)) if torch.is_tensor(x[0])}
    axes = {
        key: {i: f"{key}_{i}" for i in range(a.dim()) if a.shape[i] != b.shape[i]}
        for key, (a, b) in pairs.items()
    }
    options = {"input_names": list(pairs), "dynamic_axes": axes, "opset_version": 20}
    with cvops.use_onnx_nodes() if prefers_nodes else nullcontext():
        torch.onnx.export(module, inputs, file, dynamo=False, **options)
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(cvops.library_path("onnxruntime"))
    session = onnxruntime.InferenceSession(file.getvalue(), settings, ["CPUExecutionProvider"])
    feeds = {x.name: pairs[x.name][1].numpy(force=True) for x in session.get_inputs()}
    assert_same([torch.from_numpy(x) for x in session.run(None, feeds)], module(*others))
