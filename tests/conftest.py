import gc
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import PYTHON_ONLY, running_on, skip_without

from cvops.registry import backends
from cvops.testing import op_records


def pytest_generate_tests(metafunc):
    """A test that takes `record` runs for every op, or if so marked for each with gradients."""
    if "record" in metafunc.fixturenames:
        needs_gradients = metafunc.definition.get_closest_marker("needs_gradients")
        records = {
            op: r for op, r in op_records().items() if r.differentiable or not needs_gradients
        }
        metafunc.parametrize("record", records.values(), ids=records.keys())


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--examples", type=int, default=25, help="that each property test draws")


def pytest_collection_finish():
    """Or the collector walks all of torch and every test, again and again, while graphs compile."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    record, backend = parameters.get("record"), parameters.get("backend")
    if record and backend and record.op not in backends()[backend].kernels:
        pytest.skip(f"the {backend} backend has no kernel for {record.op}")
    if record and record.op in PYTHON_ONLY and item.get_closest_marker("needs_native"):
        pytest.skip(f"{record.op} has no native kernel")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_returned():
    """Parallel workers share the GPU, and a few tests take many GiB."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def compile_cache(tmp_path_factory):
    """torch's cache on disk does not know when an op's Python code has changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture
def fresh_compiler(compile_cache):
    torch.compiler.reset()
    # In later releases, fullgraph implies it.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=torch.__version__ < "2.11"):
        yield


@pytest.fixture
def tensor(device, backend):
    """Makes tensors on the device under test, whose backend is forced and must run."""

    def make(values, dtype=torch.float32):
        skip_without(dtype, device)
        return torch.as_tensor(values, dtype=dtype).to(device, copy=True)

    with running_on(backend):
        yield make


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def run_python(tmp_path):
    """Runs Python in a new process: a program's text, or a list of arguments."""

    def run(program, status=0, path=None, **environment):
        arguments = ["-c", textwrap.dedent(program)] if isinstance(program, str) else program
        if path:
            paths = [str(path), *filter(None, [os.environ.get("PYTHONPATH")])]
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


@pytest.fixture
def install_plugin(tmp_path):
    """Lays out a package with a backend entry point as pip would, and returns the folder."""

    def install(source, entry_points="[cvops.backends]\nacme = acme_cvops:backend\n"):
        metadata = tmp_path / "site" / "acme_cvops-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(
            "Metadata-Version: 2.1\nName: acme-cvops\nVersion: 1.0\n"
        )
        (metadata / "entry_points.txt").write_text(entry_points)
        (metadata.parent / "acme_cvops.py").write_text(textwrap.dedent(source))
        return metadata.parent

    return install
