"""torch's tools see the ops, and never their insides."""

import pytest
import torch
from support import (
    assert_all_match,
    every_real_device,
    needs_gradients,
    needs_native,
    needs_torch,
    one_of_each_kind,
    only_if,
    running_on,
    slow,
    smooth_problem,
    some,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import cvops
from cvops.compat import dcnv2
from cvops.registry import operators
from cvops.testing import assert_matches, results_of

pytestmark = pytest.mark.usefixtures("fresh_compiler")
ROIS = torch.tensor([[0.0, 1, 1, 5, 6]])


@pytest.fixture
def compiled_frames():
    """The files of the frames that torch.compile takes up."""
    from torch._dynamo import convert_frame

    convert_frame.input_codes.clear()
    return lambda: {
        (code().co_filename, code().co_name) for code in convert_frame.input_codes.seen if code()
    }


@one_of_each_kind
def test_plain_compile_stays_out_of_the_launchers(record, compiled_frames):
    args = record.arguments(record.smooth()[0])
    inputs = [args[i].requires_grad_() for i in record.differentiable_in(args)]

    def step():
        result = record.function(*args)
        if inputs:
            result.sum().backward()

    torch.compile(step, backend="eager")()
    of_registry = {
        name
        for file, name in some(compiled_frames())
        if "/registry/" in file and "/tests/" not in file
    }
    assert all("__call__" in name for name in of_registry)  # or its rest, after a graph break
    assert not [file for file, _ in compiled_frames() if "/backends/" in file]


def suppress(boxes):
    return cvops.nms(boxes, boxes[:, 0], 0.5, max_num=len(boxes) // 2)[1]


@needs_torch("2.7", "the compiler ties more sizes")
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: cvops.roi_align(x, ROIS, x.shape[-2:]), lambda n: (1, 2, n, 14 - n)),
        (
            lambda x: cvops.psa_mask(x[:, None].flatten(1, 3)[..., None, None], 0, x.shape[1:]),
            lambda n: (2, n, 14 - n),
        ),
        (suppress, lambda n: (2 * n, 4)),
        (
            lambda x: cvops.upfirdn2d(x, x[0, 0, :2, :2], padding=x.shape[-1]),
            lambda n: (1, 2, 3, n),
        ),
        *(
            pytest.param(function, lambda n: (1, 2, n, 14 - n), marks=slow)
            for function in (
                lambda x: cvops.roi_pool(x, ROIS, x.shape[-2:]),
                lambda x: cvops.roi_align_rotated(
                    x, torch.tensor([[0.0, 3, 3, 2, 2, 1]]), x.shape[-2:], 1.0
                ),
                lambda x: cvops.deform_roi_pool(x, ROIS, None, x.shape[-2:]),
                lambda x: dcnv2._DeformRoIPooling(
                    x, ROIS, None, 1.0, x.shape[-1], x.shape[1], True
                ),
            )
        ),
    ],
)
def test_a_size_taken_from_a_shape_does_not_recompile(function, shape):
    graphs = []
    compiled = torch.compile(
        function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for n in range(3, 12):
        x = torch.rand(shape(n))
        assert_matches(compiled(x), function(x))
    assert len(graphs) == 2  # for the first sizes, and for any


@slow
@every_real_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("side", [1, 6])
def test_inductor_agrees_on_the_layout_of_an_input_that_is_not_saved(device, layout, side):
    def function(x):
        larger = cvops.upsample2d(x * 2, torch.ones(2, device=device))
        return cvops.roi_align(cvops.bias_act(larger, act="lrelu") + 1, ROIS.to(device), 2).sin()

    x = torch.randn(1, 3, side, side, device=device).to(memory_format=layout).requires_grad_()
    results = [f(x) for f in (torch.compile(function, fullgraph=True), function)]
    assert_all_match(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))


@one_of_each_kind
@needs_gradients
@needs_native
def test_a_traced_step_chooses_when_it_runs(record):
    function, inputs = smooth_problem(record, "cpu")

    def step(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs)

    graph = make_fx(step)(*inputs)
    for backend in "cpu", "python":
        with running_on(backend):
            assert_all_match(graph(*(x.detach() for x in inputs)), step(*inputs))


@every_real_device
@one_of_each_kind
@needs_native
def test_the_profiler_names_the_op_and_its_backward_pass(record, device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results_of(record, record.arguments(record.smooth()[0], device))
    names = {event.name for event in profile.events()}
    assert f"cvops::{record.op}" in names
    assert (f"cvops::_{record.op}_backward" in names) == bool(record.differentiable)


@needs_gradients
@needs_native
def test_a_results_grad_fn_names_its_op(record):
    function, inputs = smooth_problem(record, "cpu")
    assert function(*inputs).grad_fn.name() == f"cvops_{record.op}_Backward"


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_flops_of_a_deformable_convolution(mode):
    layer, input, offset = (
        cvops.DeformConv2d(64, 64, 3, padding=1),
        torch.ones(1, 64, 64, 64),
        torch.zeros(1, 18, 64, 64),
    )
    with mode():
        assert flops_of(lambda: layer(input, offset)) == 2 * 9 * 64**4 + 2 * 4 * 9 * 64**3


@needs_native
@only_if(lambda record: operators()[record.op].multiply_adds)
def test_the_flop_counter_has_each_formula_for_both_passes(record):
    args = record.arguments(record.smooth()[0])
    forward = 2 * operators()[record.op].multiply_adds(*args)
    assert flops_of(lambda: record.function(*args)) == forward > 0
    assert flops_of(lambda: results_of(record, args)) == forward * (
        1 + min(len(record.differentiable), 2)
    )
