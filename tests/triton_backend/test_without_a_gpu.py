"""Runs the Triton kernels in the interpreter, and compiles those launches for three GPUs.

On a GPU, the generic tests run this backend like any other, with ids such as `cuda-triton`.
"""

import os
import pickle
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, TRITON_FAMILIES, some

from cvops.registry import backends

triton = pytest.importorskip("triton", minversion="3.6")

FOLDER = ROOT / "backends" / "triton"
# Each GPU has its lanes, and the dtype that a default run compiles for it.
TARGETS = {
    "gfx942": (("hip", "gfx942", 64), torch.float32),
    "gfx1100": (("hip", "gfx1100", 32), torch.float16),
    "sm_86": (("cuda", 86, 32), torch.bfloat16),
}
SHARED_BYTES = 64 * 1024  # This is all that AMD's GPUs have.


def ops_of(family):
    """Returns the ops that the backend serves, out of those that the family's records declare."""
    records = (ROOT / "api" / "testing" / "records" / family).glob("[a-z]*.py")
    modules = [import_module(f"cvops.testing.records.{family}.{path.stem}") for path in records]
    values = [value for module in modules for value in vars(module).values()]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return sorted({getattr(x, "op", None) for x in items} & backends()["triton"].kernels.keys())


def kernels_of(family):
    return {
        (f"cvops.backends.triton.{family}.{path.stem}", name)
        for path in (FOLDER / family).glob("*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text("utf-8"), re.MULTILINE)
    }


@pytest.fixture(scope="module")
def launches(request, tmp_path_factory):
    """Returns the launches of the selected families' ops, once their results have matched."""
    cases = (
        x for x in request.session.items if x.originalname == "test_kernels_are_right_and_compile"
    )
    ops = [op for case in cases for op in some(ops_of(case.callspec.params["family"]))]
    path, everything = tmp_path_factory.mktemp("triton") / "launches", request.config.option.slow
    command = [sys.executable, Path(__file__).with_name("interpret.py"), "--launches", path, *ops]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        command + ["--all"] * everything, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-1000:] + result.stderr
    assert {x.split()[0] for x in result.stdout.splitlines() if x.endswith("| runs")} == set(ops)
    return pickle.loads(path.read_bytes())


def compile_for(target, launch, half, monkeypatch):
    """Compiles a launch as Triton would on that GPU, with `half` in place of float16."""
    from triton.backends.compiler import GPUTarget

    module, name, args, named = launch
    driver = SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def convert(arg):
        if not isinstance(arg, torch.dtype):
            return arg
        return torch.empty(0, dtype=half if arg is torch.float16 else arg)

    named = {key: convert(arg) for key, arg in named.items()}
    return getattr(import_module(module), name).warmup(*map(convert, args), grid=(1,), **named)


@pytest.mark.parametrize("family", TRITON_FAMILIES)
def test_kernels_are_right_and_compile(family, launches, monkeypatch, request):
    everything = request.config.option.slow
    for kernel in some(sorted(kernels_of(family))):
        own = [each for each in launches if each[:2] == kernel]
        assert own, f"no sample launches {kernel}; name one in interpret.py"
        narrow = [each for each in own if torch.float16 in each[2]] or own
        for target, default in TARGETS.values():
            for dtype in [x for _, x in TARGETS.values()] if everything else [default]:
                launch = (own if dtype is torch.float32 else narrow)[0]
                compiled = compile_for(target, launch, dtype, monkeypatch)
                assert compiled.asm["hsaco" if target[0] == "hip" else "cubin"]
                assert compiled.metadata.shared <= SHARED_BYTES, kernel


def test_no_op_is_left_out():
    assert {op for family in TRITON_FAMILIES for op in ops_of(family)} == set(
        backends()["triton"].kernels
    )
