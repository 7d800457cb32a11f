"""When the Triton backend is loaded and chosen, and what is said where it is missing."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from support import RECORDS, only_if, running_on, runs_on

import cvops
from cvops.backends import cuda, triton
from cvops.compat._diverting import _has_kernels
from cvops.registry import selection
from cvops.testing import record_kernels, requires_device, results_of

GPU = torch.device("cuda", 0)
served = only_if(lambda record: runs_on(record, "triton"))


def test_a_call_on_a_native_backend_does_not_import_triton(run_python):
    run_python("""
        import sys, torch
        before = "triton" in sys.modules
        import cvops
        for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
            maps = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
            cvops.upfirdn2d(maps, maps.new_ones(2, 2)).sum().backward()
        assert "upfirdn2d" in cvops.registry.backends()["triton"].kernels
        assert ("triton" in sys.modules) == before
        assert "cvops.backends.triton.core.language" not in sys.modules
    """)


@pytest.fixture
def system(monkeypatch):
    """Pretends that a GPU is present, and that cvops has no CUDA library."""

    def set_up(platform, hip=None, has_triton=True):
        for package in cuda, triton:
            monkeypatch.setattr(package, "sys", SimpleNamespace(platform=platform))
            for name, empty in ("_load_errors", {}), ("working_on", set()), ("not_made_for", set()):
                monkeypatch.setattr(package.backend, name, empty)
        monkeypatch.setattr(selection, "_warned", set())
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.delenv("CVOPS_CUDA_LIBRARY", raising=False)
        monkeypatch.setattr(cuda, "__file__", "/absent/__init__.py")
        monkeypatch.setattr(cuda, "library", cuda.library.__wrapped__)
        if has_triton:
            monkeypatch.setattr(triton.backend, "load", lambda device: None)
        else:
            monkeypatch.setitem(sys.modules, "triton", None)

    return set_up


def choice_and_warnings(op):
    args = RECORDS[op].arguments(RECORDS[op].smooth()[0])
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        chosen = [selection.choose((op, args, GPU, False, None), "auto") for _ in range(2)]
    return chosen[0].name, [str(each.message) for each in given]


@pytest.mark.parametrize(("platform", "hip"), [("linux", "7.1"), ("win32", None)])
def test_where_no_cuda_backend_exists_triton_serves_in_silence(system, platform, hip):
    system(platform, hip)
    assert choice_and_warnings("ms_deform_attn") == ("triton", [])
    assert choice_and_warnings("tin_shift") == ("python", [])


def test_windows_is_told_once_to_install_triton(system):
    system("win32", has_triton=False)
    chosen, (warning,) = choice_and_warnings("ms_deform_attn")
    assert chosen == "python" and "pip install triton-windows" in warning


def test_a_cuda_library_that_could_be_built_is_still_missed(system):
    system("linux")
    chosen, (warning,) = choice_and_warnings("ms_deform_attn")
    assert chosen == "triton" and "installed without it" in warning


def test_an_old_triton_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.1.0+git"))
    with pytest.raises(ImportError, match=r"needs Triton 3\.6 or later, not 3\.1\.0"):
        triton.backend.load(GPU)


def test_other_libraries_keep_the_ops_that_triton_lacks(system):
    system("linux", "7.1")
    assert _has_kernels(GPU, "ms_deform_attn")
    assert not _has_kernels(GPU, "tin_shift") and not _has_kernels(GPU, True)


def test_deterministic_mode_leaves_atomics_to_the_python_backend(system, deterministic):
    system("linux", "7.1")
    assert choice_and_warnings("ms_deform_attn") == ("python", [])
    assert choice_and_warnings("upfirdn2d") == ("triton", [])


@requires_device("cuda")
def test_deterministic_mode_that_starts_after_the_forward_pass_is_not_ignored(request):
    value, *others = (each.cuda() for each in attention(3))
    with running_on("triton"):
        loss = cvops.ms_deform_attn(value.requires_grad_(), *others).sum()
    request.getfixturevalue("deterministic")
    with pytest.raises(cvops.BackendError, match="deterministic mode is on"):
        loss.backward()


@requires_device("cuda")
@served
def test_it_ranks_between_cuda_and_python(record, monkeypatch):
    args = record.arguments(record.smooth()[0], "cuda")
    assert cvops.explain(record.function, *args).reasons["triton"].endswith("ranks higher")
    monkeypatch.delitem(cuda.backend.kernels, record.op)
    with record_kernels() as calls:
        results_of(record, args)
    assert {call.backend for call in calls} == {"triton"}


def attention(count):
    shapes = torch.tensor([[count, 3], [1, count]])
    points = torch.rand(count, 2 * count, 2, 2, 3, 2), torch.rand(count, 2 * count, 2, 2, 3)
    return torch.rand(count, 4 * count, 2, 8), shapes, torch.tensor([0, 3 * count]), *points


def maps(*channels):
    return lambda count: [torch.rand(count, each, count, count) for each in channels]


SIZED = {
    "ms_deform_attn": (attention, []),
    "dcnv3": (lambda count: [x.movedim(1, 3) for x in maps(8, 18, 9)(count)], []),
    "deform_conv2d": (lambda count: [*maps(8, 18)(count), torch.rand(4, 8, 3, 3)], [1, 1]),
    "upfirdn2d": (lambda count: [*maps(8)(count), torch.rand(4, 4)], [2, 1, 2]),
}


@requires_device("cuda")
@pytest.mark.parametrize("name", SIZED)
def test_other_counts_compile_nothing(name, monkeypatch):
    from triton import knobs

    make, options = SIZED[name]
    compiled = []
    for count in 3, 1, 16, 37:
        tensors = [x.cuda().requires_grad_(x.is_floating_point()) for x in make(count)]
        with running_on("triton"):
            getattr(cvops, name)(*tensors, *options).sum().backward()
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
    assert not compiled


def search_among(count):
    """Runs the ops of boxes, points and sites on that many of each."""
    points, scores = torch.rand(2, count, 3, device="cuda"), torch.rand(count, device="cuda")
    boxes, offsets = points.movedim(0, 1).flatten(1), torch.tensor([0, count], device="cuda")
    cvops.nms(boxes[:, :4], scores, 0.5)
    cvops.nms_rotated(boxes[:, :5], scores, 0.5)
    cvops.furthest_point_sample(points, count)
    cvops.knn(3, points)
    cvops.ball_query(0, 0.1, 3, points, points)
    cvops.ragged_knn(points[0], offsets, 3)
    features = torch.rand(1, 8, 99, 99, device="cuda", requires_grad=True)
    cvops.roi_align(features, boxes[:, :5], 2).sum().backward()
    sites = torch.arange(count, device="cuda")[:, None] * torch.tensor([0, 0, 1], device="cuda")
    layers = cvops.SubMConv2d(3, 3, 3).cuda(), cvops.SparseConv2d(3, 3, 3).cuda()
    x = cvops.SparseConvTensor(points[0].requires_grad_(), sites, [3, count + 2], 1)
    cvops.SparseSequential(*layers)(x).features.sum().backward()


@requires_device("cuda")
def test_other_counts_of_boxes_points_and_sites_compile_nothing(monkeypatch):
    from triton import knobs

    compiled = []
    for count in 3, 1, 16, 5001:
        with running_on("triton"):
            search_among(count)
        monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"]))
    assert not compiled
