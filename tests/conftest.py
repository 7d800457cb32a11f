import gc
import inspect
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import RECORDS, elements_in, kind_of, running_on, runs_on, skip_without, some


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="run every test, on every op and every sample"
    )
    parser.addoption("--examples", type=int, help="that each property test draws")


def pytest_configure():
    """Parallel workers share the cores: OpenMP threads that wait for a core spin for long."""
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(torch.get_num_threads() // int(workers), 1)
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_generate_tests(metafunc):
    """A test that takes `record` runs for every op, or for one of each kind."""
    if "record" in metafunc.fixturenames:
        records = list(RECORDS.values())
        if (
            metafunc.definition.get_closest_marker("one_of_each_kind")
            and not metafunc.config.option.slow
        ):
            records = list({kind_of(record): record for record in reversed(records)}.values())
        metafunc.parametrize("record", records, ids=[record.op for record in records])


def applies(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    given = {"slow": item.config.option.slow, **given}
    record, backend = given.get("record"), given.get("backend")
    if record and backend and not runs_on(record, backend):
        return False
    conditions = (mark.args[0] for mark in item.iter_markers("only_if"))
    return all(each(*map(given.get, inspect.signature(each).parameters)) for each in conditions)


def reason_to_skip(item):
    if item.get_closest_marker("slow") and not item.config.option.slow:
        return "needs --slow"
    return next((x.kwargs["reason"] for x in item.iter_markers("skipif") if x.args[0]), None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Drops cases that do not exist. Of those that cannot run, one is left for each reason."""
    kept, reasons = [], set()
    for item in filter(applies, items):
        if reason := reason_to_skip(item):
            if reason in reasons:
                continue
            reasons.add(reason)
            item.add_marker(pytest.mark.skip(reason=reason))
        kept.append(item)
    items[:] = kept


def pytest_collection_finish():
    """Or the collector walks all of torch and every test, again and again, while graphs compile."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def samples(record, backend, request):
    """Samples exist to cover a native kernel's paths. The Python backend has few, and is slow."""
    every = some(record.samples())
    if backend != "python" or request.config.option.slow:
        return every
    return sorted(every, key=lambda sample: elements_in(sample.args))[: len(every) // 2 + 1 : 4]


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
            paths = [
                *map(str, path if isinstance(path, list) else [path]),
                *filter(None, [os.environ.get("PYTHONPATH")]),
            ]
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
