"""The boundary checks each call of a native kernel against the kernel's declaration."""

from dataclasses import replace

import pytest
import torch
from support import every_real_backend, only_if, running_on

from cvops.backends import cpu, cuda
from cvops.backends.common.core.native import launch
from cvops.testing import requires_device, results_of

native = only_if(lambda backend: backend != "python")
# These kernels see only a run of elements, and so take any rank.
ANY_RANK = {"bias_act": (0, 2, 3), "window_sums": (0,)}
# These are told which axis to reduce, and take the others as one.
ANY_RANK |= {
    "reduce_groups": (0, 3, 4),
    "reduce_groups_backward": (0, 1, 4),
    "group_softmax": (0, 1, 4),
}


def roi_call(device, **changes):
    tensors = {
        "input": torch.ones(1, 2, 4, 4, device=device),
        "rois": torch.tensor([[0.0, 1, 1, 3, 3]], device=device),
        "offset": None,
        "output": torch.zeros(1, 2, 2, 2, device=device),
    }
    options = {"kind": "avg", "size": (2, 2), "scale": 1.0, "aligned": True, "sampling_ratio": 0}
    options |= {"clockwise": False, "rounded": False, "is_level": False}
    options |= {"offset_gain": 0, "regions": 1}
    for name, change in changes.items():
        given = tensors if name in tensors else options
        given[name] = change(given[name]) if callable(change) else change
    return list(tensors.values()), {name: x for name, x in options.items() if x is not ...}


@every_real_backend
@native
def test_a_call_that_fits_runs(device, backend):
    tensors, options = roi_call(device, scale=1, size=[2, 2])
    assert launch("roi_forward", *tensors, **options) == ()
    assert tensors[-1].eq(1).all()


@every_real_backend
@native
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": torch.Tensor.int}, "input has dtype int32; expected float64 or float32 or"),
        ({"input": torch.Tensor.cfloat}, "input has a dtype that no kernel takes"),
        ({"rois": torch.Tensor.double}, "rois has dtype float64; expected float32$"),
        ({"output": torch.Tensor.half}, "output has dtype float16; expected float32$"),
        ({"rois": torch.flatten}, "rois has rank 1; expected 2$"),
        ({"input": lambda x: x[(None,) * 6]}, "input has rank 10; expected 4$"),
        ({"rois": None}, "rois is absent; expected a tensor$"),
        ({"aligned": ..., "alinged": True}, "there is no option alinged; expected kind, size,"),
        ({"aligned": ...}, "the option aligned is missing$"),
        ({"aligned": 1}, "aligned is an integer; expected a flag$"),
        ({"sampling_ratio": 2.5}, "sampling_ratio is a number; expected an integer$"),
        ({"sampling_ratio": 2**63}, "sampling_ratio is a number; expected an integer$"),
        ({"scale": "1"}, "scale is text; expected a number$"),
        ({"scale": None}, "scale is None; expected a flag, text, or one or more numbers$"),
        ({"size": 2}, "size has 1 items; expected 2$"),
        ({"size": [2] * 20}, "size has 20 items; expected 2$"),
        ({"kind": "mean"}, "kind is 'mean'; expected one of avg, max, rotated,"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_call_that_does_not_fit_is_refused_by_name(device, backend, changes, message):
    tensors, options = roi_call(device, **changes)
    with pytest.raises(ValueError, match=f"^roi_forward: {message}"):
        launch("roi_forward", *tensors, **options)
    assert not tensors[-1].any()


def test_the_kernel_and_the_count_of_its_tensors_are_checked():
    tensors, options = roi_call("cpu")
    with pytest.raises(ValueError, match=r"^there is no kernel roi_froward$"):
        launch("roi_froward", *tensors, **options)
    with pytest.raises(ValueError, match=r"got 3 tensors; expected 4: input, rois, offset, output"):
        launch("roi_forward", *tensors[:3], **options)
    with pytest.raises(ValueError, match="too many tensors or options"):
        launch("roi_forward", *tensors * 5, **options)


@requires_device("cuda")
@pytest.mark.parametrize(("device", "other"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_tensor_on_another_device_is_refused(device, other):
    tensors, options = roi_call(device, rois=lambda x: x.to(other))
    with pytest.raises(ValueError, match="rois is on another device"):
        launch("roi_forward", *tensors, **options)


def test_offsets_and_masks_may_be_wider_than_the_features_but_only_together():
    options = {"kernel_size": (1, 1), "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
    options |= {"groups": 1, "offset_scale": 1.0, "remove_center": False}
    input, output = torch.ones(2, 1, 1, 1, 1).half()
    offset, mask = torch.zeros(1, 1, 1, 2), torch.full((1, 1, 1, 1), 3.0)
    launch("dcn_forward", input, offset, mask, output, **options)
    assert output.item() == 3
    with pytest.raises(ValueError, match=r"mask has dtype float16; expected float32$"):
        launch("dcn_forward", input, offset, mask.half(), output, **options)


def misfits(kernel, tensors, options):
    """Calls that differ from a right one in one argument, each with its complaint."""
    for i, tensor in enumerate(tensors):
        if tensor is None:
            continue
        before, after = tensors[:i], tensors[i + 1 :]
        yield (*before, tensor.to(torch.int16), *after), options, r"\w+ has dtype"
        if i not in ANY_RANK.get(kernel, ()):
            yield (
                (*before, tensor[(None,) * (7 - tensor.dim())], *after),
                options,
                r"\w+ has rank 7",
            )
    for name in options:
        others = {key: value for key, value in options.items() if key != name}
        yield tensors, others, f"the option {name} is missing"
    yield tensors, {**options, "unheard_of": 1}, "there is no option unheard_of"


@every_real_backend
@native
def test_every_launch_of_an_op_is_checked(record, device, backend, monkeypatch):
    checked = []

    def trying_misfits(library):
        def launch(kernel, threads, device, stream, tensors, options):
            for wrong_tensors, wrong_options, message in misfits(kernel, tensors, options):
                with pytest.raises(ValueError, match=f"^{kernel}: {message}"):
                    library.launch(kernel, threads, device, stream, wrong_tensors, wrong_options)
            checked.append(kernel)
            return library.launch(kernel, threads, device, stream, tensors, options)

        def run(place, *call):  # tests/generic/test_plans.py tries a plan's misfits.
            checked.append(place)
            return library.run(place, *call)

        return replace(library, launch=launch, run=run)

    package = {"cpu": cpu, "cuda": cuda}[backend]
    assert package.backend.load_error(torch.empty(0, device=device).device) is None
    library = trying_misfits(package.library())
    monkeypatch.setattr(package, "library", lambda: library)
    monkeypatch.setattr(cpu, "library_for_brief_calls", lambda: library)
    with running_on(backend):
        for sample in record.samples()[:3]:
            results_of(record, record.arguments(sample, device))
    assert checked


def test_an_error_of_torchs_allocator_is_raised_as_it_is(monkeypatch):
    def no_memory(*_):
        raise torch.cuda.OutOfMemoryError("none is left")

    operands = torch.rand(3, 18), torch.rand(2, 8), torch.empty(3, 2)
    monkeypatch.setattr(torch.Tensor, "new_empty", no_memory, raising=False)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="none is left"):
        launch("convex_iou", *operands)
