import gc
import inspect
import os
import subprocess
import sys
import textwrap

import pytest
import torch
from support import (
    RECORDS,
    TRITON_FAMILIES,
    elements_in,
    kind_of,
    only_if,
    runs_on,
    samples_for,
    skip_without,
)

from cvops import BackendError, use_backend
from cvops.testing import record_kernels, why_unavailable

LACKING_A_GPU = pytest.StashKey[int]()
IS_REFUSED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="run every test, on every op and every sample"
    )
    parser.addoption("--examples", type=int, help="how many examples each property test draws")


def pytest_configure():
    """Parallel workers share the cores: OpenMP threads that wait for a core spin for long."""
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        threads = max(torch.get_num_threads() // int(workers), 1)
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Pauses the garbage collector, since nearly all that collection allocates stays alive."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_generate_tests(metafunc):
    """A test that takes `record` runs for every op, or for one of each kind."""
    if "record" in metafunc.fixturenames:
        records, for_triton = list(RECORDS.values()), []
        if (
            metafunc.definition.get_closest_marker("one_of_each_kind")
            and not metafunc.config.option.slow
        ):
            records = list({kind_of(record): record for record in reversed(records)}.values())
            # Triton may serve none of those, so it gets two of its own.
            for_triton = [RECORDS[x] for x in ("fused_ms_deform_attn", "upfirdn2d")]
        cases = [pytest.param(x, id=x.op) for x in records]
        is_triton = only_if(lambda backend: backend == "triton")
        cases += [pytest.param(x, id=x.op, marks=is_triton) for x in for_triton if x not in records]
        metafunc.parametrize("record", cases)


def applies(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    given = {"slow": item.config.option.slow, **given}
    record, backend = given.get("record"), given.get("backend")
    if record and backend and not runs_on(record, backend):
        return False
    if backend == "triton":
        is_float64 = torch.float64 in (given.get("dtype"), given.get("geometry"))
        if is_float64 or item.path.parent.name not in ("generic", *TRITON_FAMILIES):
            return False
    conditions = (mark.args[0] for mark in item.iter_markers("only_if"))
    return all(each(*map(given.get, inspect.signature(each).parameters)) for each in conditions)


def reasons_to_skip(item):
    is_left_out = item.get_closest_marker("slow") and not item.config.option.slow
    marks = (mark for mark in item.iter_markers("skipif") if mark.args[0])
    return ["needs --slow"] * bool(is_left_out) + [mark.kwargs["reason"] for mark in marks]


def pytest_itemcollected(item):
    """Has `-k cuda` select the tests that are marked by `requires_device("cuda")`."""
    item.extra_keyword_matches.update(
        x.kwargs.get("device", "") for x in item.iter_markers("skipif")
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Drops the cases that do not exist, such as an op on a backend that has no kernel for it."""
    items[:] = filter(applies, items)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """Counts the tests that lack only a GPU, and keeps one skipped test for each reason to skip.

    By now `-k`, `-m` and `--last-failed` have made their choice, and no xdist worker has yet
    reported its tests.
    """
    kept, seen, lacking_a_gpu = [], set(), 0
    for item in session.items:
        if reasons := reasons_to_skip(item):
            lacking_a_gpu += set(reasons) == {why_unavailable("cuda")}
            if reasons[0] in seen:
                continue
            seen.add(reasons[0])
            item.add_marker(pytest.mark.skip(reason=reasons[0]))
        kept.append(item)
    session.items[:] = kept
    session.config.stash[LACKING_A_GPU] = lacking_a_gpu
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["lacking_a_gpu"] = lacking_a_gpu
    # Otherwise the garbage collector walks all of torch and every test while graphs compile.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """xdist's controller collects nothing. Each worker collects every test, so all counts agree."""
    if count := getattr(node, "workeroutput", {}).get("lacking_a_gpu"):
        node.config.stash[LACKING_A_GPU] = count


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    """Prints the count after pytest's own summary, so that it stands just above the last line."""
    result = yield
    if count := config.stash.get(LACKING_A_GPU, 0):
        tests = "1 test" if count == 1 else f"{count:,} tests"
        message = f"{tests} did not run for want of a GPU: {why_unavailable('cuda')}"
        terminalreporter.write_line(message, yellow=True, bold=True)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Triton serves only some calls. A test that forces it on another skips, with the reason."""
    try:
        return (yield)
    except BackendError as error:
        if "the triton backend was asked for" not in str(error) or "failed to load" in str(error):
            raise
        item.stash[IS_REFUSED] = True
        pytest.skip(str(error))


@pytest.fixture
def samples(record, backend, request):
    """Samples exist to cover a native kernel's paths. The Python backend has few, and is slow.

    Triton compiles for nearly every sample, so only its float32 parity test gets them all.
    """
    every = samples_for(record, backend)
    if backend == "triton" and not request.config.option.slow:
        return every if request.node.callspec.params.get("dtype") is torch.float32 else every[::5]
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
def tensor(device, backend, request):
    """Makes tensors on the device under test, whose backend is forced and must run."""

    def make(values, dtype=torch.float32):
        skip_without(dtype, device)
        return torch.as_tensor(values, dtype=dtype).to(device, copy=True)

    with use_backend(backend), record_kernels() as calls:
        yield make
    assert request.node.stash.get(IS_REFUSED, False) or {x.backend for x in calls} == {backend}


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
        (metadata.parent / "acme_cvops.py").write_text(textwrap.dedent(source), "utf-8")
        return metadata.parent

    return install
