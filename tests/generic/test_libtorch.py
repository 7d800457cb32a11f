"""Every planned op through the library for libtorch, in processes that never import cvops."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mistakes import variations
from models import PLANNED, model_of
from support import RECORDS, every_real_device, largest_sample, needs_torch, slow, some

import cvops
from cvops.registry.declaration import as_tuple
from cvops.testing import assert_matches

pytestmark = needs_torch("2.10", "the stable C interface lacks lists and strings")

CALL_EACH = """
    import sys, torch
    torch.ops.load_library({library!r})
    outcomes = []
    for op, args in torch.load("calls.pt"):
        try:
            outcomes.append(getattr(torch.ops.cvops, f"_{{op}}_forward")(*args))
        except RuntimeError as error:
            outcomes.append(str(error))
    assert "cvops" not in sys.modules
    torch.save(outcomes, "outcomes.pt")
"""
# This call's box covers the map, whose mean is 1.
POOL = """
    map, box = torch.ones(1, 1, 2, 2, requires_grad=True), torch.tensor([[0.0, 0, 0, 2, 2]])
    arguments = map, box, (1, 1), 1.0, 2, "avg", True
"""


def assert_same(outputs, expected, record, args):
    for output, wanted in zip(as_tuple(outputs), as_tuple(expected), strict=True):
        assert output.device == wanted.device, record.op
        assert_matches(output, wanted, record.op, record.slack(args))


def good_calls(record, device):
    """Each dtype takes its own way through the host, and the largest sample uses threads."""
    small = record.smooth()[0]
    samples = small, *record.empty(), largest_sample(record)
    yield from (record.arguments(sample, device) for sample in samples)
    yield from (record.arguments(small, device, x) for x in (torch.float64, torch.bfloat16))
    yield from variations(record.arguments(small, device), channels_last)


def channels_last(tensor):
    return [tensor.contiguous(memory_format=torch.channels_last)] if tensor.dim() == 4 else []


def bad_calls(record, device):
    """The dispatcher itself refuses an option of the wrong type, or a list of the wrong length."""
    good = record.arguments(record.smooth()[0], device)
    yield from variations(good, lambda tensor: [tensor.to(torch.complex64)])
    cases = *record.invalid(), *(record.bad_values() if device == "cpu" else ())
    yield from (record.arguments(case, device) for case in cases)


@every_real_device
def test_results_are_pythons_and_bad_arguments_are_refused(device, run_python, tmp_path):
    if device not in ("cpu", "cuda"):
        pytest.skip("the library serves the CPU and CUDA")
    good = [(op, args) for op in some(PLANNED) for args in good_calls(RECORDS[op], device)]
    bad = [(op, args) for op in PLANNED for args in bad_calls(RECORDS[op], device)]
    calls = [(op, [*args, "auto"]) for op, args in good + bad]
    torch.save([*calls, (good[0][0], [*good[0][1], "python"])], tmp_path / "calls.pt")
    run_python(CALL_EACH.format(library=cvops.library_path("torch")))

    *outcomes, forced = torch.load(tmp_path / "outcomes.pt")
    for (op, args), outputs in zip(good, outcomes):
        assert not isinstance(outputs, str), outputs
        assert_same(outputs, getattr(torch.ops.cvops, op)(*args), RECORDS[op], args)
    for (op, _), message in zip(bad, outcomes[len(good) :], strict=True):
        assert isinstance(message, str) and message.startswith(f"{op}: "), (op, message)
    assert "the python backend was asked for, which needs Python" in forced


@pytest.mark.parametrize("library_is_first", [False, True])
def test_python_serves_calls_whichever_is_loaded_first(library_is_first, run_python):
    steps = ["import cvops", f"torch.ops.load_library({cvops.library_path('torch')!r})"]
    first, second = reversed(steps) if library_is_first else steps
    result = run_python(f"""
    import torch
    {first}
    {second}
    from cvops.testing import record_kernels
    from torch._subclasses import FakeTensorMode
    {POOL}
    with torch.inference_mode(), record_kernels() as calls:
        assert torch.ops.cvops._roi_align_forward(*arguments, "python").item() == 1
    assert [call.backend for call in calls] == ["python"]
    torch.ops.cvops._roi_align_forward(*arguments, "cpu").backward()
    assert map.grad.eq(0.25).all()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert torch.ops.cvops._roi_align_forward(*arguments, "auto").shape == (1, 1, 1, 1)
    """)
    assert "Warning" not in result.stderr and "Exception" not in result.stderr


class Together(torch.nn.Module):
    """Several models in one, since each package takes long to compile."""

    def __init__(self, models):
        super().__init__()
        self.models = models

    def forward(self, tensors):
        tensors = iter(tensors)
        calls = [model([next(tensors) for _ in model.inputs]) for model in self.models.values()]
        return [output for outputs in calls for output in as_tuple(outputs)]

    def inputs(self, of_model):
        return [x.clone() for model in self.models.values() for x in of_model(model)]

    def dynamic_shapes(self):
        sizes = {}
        axes = [axis and f"{op}_{axis}" for op, x in self.models.items() for axis in x.axes]
        return ([axis and {0: sizes.setdefault(axis, torch.export.Dim(axis))} for axis in axes],)


def build_runner(path):
    """The program links libtorch, and nothing of Python or cvops."""
    torch_folder = Path(torch.__file__).parent
    libraries = "-ltorch", "-ltorch_cpu", "-lc10", "-ldl"
    command = ["c++", "-std=c++20", Path(__file__).with_name("run_package.cpp"), "-o", path]
    command += [f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
    command += [f"-Wl,-rpath,{torch_folder}/lib,--no-as-needed", *libraries]
    return subprocess.Popen(command)


@slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux's c++")
@every_real_device
def test_a_cxx_program_runs_a_package_at_any_size(device, tmp_path, compile_cache):
    compiling = build_runner(tmp_path / "run_package")
    whole = Together({op: model_of(RECORDS[op], RECORDS[op].smooth()[0], device) for op in PLANNED})
    shapes = whole.dynamic_shapes()
    program = torch.export.export(whole, (whole.inputs(lambda x: x.inputs),), dynamic_shapes=shapes)
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/all.pt2")

    calls = {
        "longer": whole.inputs(lambda model: model.longer()),
        "one": whole.inputs(lambda model: model.with_items(1)),
        "none": whole.inputs(lambda model: model.with_items(0)),
    }
    # The first column of RoI align's boxes is the image's index, which the CPU checks.
    roi_align = whole.models["roi_align"]
    wrong = whole.inputs(lambda x: [x.inputs[0], x.inputs[1] + 99] if x is roi_align else x.inputs)
    for name, inputs in {"wrong": wrong, **calls}.items():
        torch.save(inputs, tmp_path / name)
    assert compiling.wait() == 0
    command = ["./run_package", cvops.library_path("torch"), package, "wrong", *calls]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    assert f"backends/{device}/libcvops_" in result.stdout
    assert "libpython" not in result.stdout and "libtorch_python" not in result.stdout
    if device == "cpu":
        assert "roi_align: " in result.stderr + (tmp_path / "wrong.error").read_text()
    for name, inputs in calls.items():
        assert not (tmp_path / f"{name}.error").exists(), result.stderr
        outputs, inputs = iter(torch.load(tmp_path / f"{name}.out")), iter(inputs)
        for op, model in whole.models.items():
            args = [next(inputs) for _ in model.inputs]
            expected = as_tuple(model(args))
            assert_same([next(outputs) for _ in expected], expected, RECORDS[op], args)
