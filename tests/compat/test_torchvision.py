"""`cvops.compat.torchvision` and its hook, against torchvision itself."""

import copy
import io
import pickle

import pytest
import torch
from support import assert_all_match, every_real_device, needs_torch, slow

import cvops
from cvops.compat import torchvision as ours
from cvops.testing import assert_matches, record_kernels

torchvision = pytest.importorskip("torchvision")
theirs = torchvision.ops


@pytest.fixture
def hooked():
    yield ours.install()
    ours.uninstall()


def boxes_of(count, device="cpu", dtype=torch.float64):
    """On half pixels, where rounding and ties show. Some are empty, inverted or off the map."""
    corners = torch.randint(-8, 40, (count, 2))
    return (torch.cat([corners, corners + torch.randint(-2, 24, (count, 2))], 1) / 2).to(
        device, dtype
    )


def agree(name, device, inputs, call):
    results = []
    with record_kernels() as calls:
        for module in ours, theirs:
            leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
            result = call(getattr(module, name), *leaves)
            grad = torch.arange(result.numel()).sin().view_as(result).to(result)
            results.append([result, *torch.autograd.grad(result, leaves, grad)])
    assert [call.backend for call in calls] == [device] * 2
    assert_all_match(*results)


@every_real_device
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("roi_align", (3,)),
        ("roi_align", ((2, 5), 0.5, 2, True)),
        ("roi_align", ([3, 2], 0.5, 0, True)),
        ("roi_pool", (4,)),
        ("roi_pool", ((2, 4), 0.5)),
    ],
    ids=str,
)
def test_pooling(device, name, options):
    boxes = [boxes_of(40, device), boxes_of(0, device), boxes_of(25, device)]
    tied = torch.randint(5, (3, 5, 14, 16)).double()
    agree(name, device, [tied], lambda pool, x: pool(x, boxes, *options))


def off_the_grid(device):
    """A sample exactly on the map's border could be rounded to either side of it."""
    boxes = (boxes_of(count, device) for count in (40, 0, 25))
    return [each + torch.rand_like(each) / 10 for each in boxes]


def per_bin_maps(size, channels=3):
    rows, columns = (size, size) if isinstance(size, int) else size
    return torch.randn(3, channels * rows * columns, 14, 16, dtype=torch.float64)


def values_and_gradient(pool, maps, *arguments):
    leaf = maps.clone().requires_grad_()
    result = pool(leaf, *arguments)
    grad = torch.arange(result.numel()).sin().view_as(result).to(result)
    return result, torch.autograd.grad(result, leaf, grad)[0]


every_output_size = pytest.mark.parametrize("size", [1, 3, (2, 5), [7, 3]], ids=str)


@every_real_device
@every_output_size
@pytest.mark.parametrize("options", [(), (0.5, 0), (1.0, 2), (0.7, 3)], ids=str)
def test_position_sensitive_align(device, size, options):
    boxes = off_the_grid(device)
    if not options or options[1] <= 0:
        # torchvision divides by zero where a box has no samples.
        boxes = [each[(each[:, 2:] > each[:, :2]).all(1)] for each in boxes]
    maps = per_bin_maps(size)
    agree("ps_roi_align", device, [maps], lambda pool, x: pool(x, boxes, size, *options))


@every_real_device
def test_position_sensitive_align_gives_zero_for_torchvisions_nan(device):
    arguments = per_bin_maps(2).to(device), torch.full((1, 5), 2.0, device=device).double(), 2
    assert theirs.ps_roi_align(*arguments).isnan().all()
    assert (ours.ps_roi_align(*arguments) == 0).all()


@every_real_device
@every_output_size
@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_position_sensitive_pool(device, size, scale, dtype):
    """torchvision's values leave out the last row and column, and its gradient does not."""
    boxes = [boxes_of(count, device, dtype) * 1.5 for count in (40, 0, 25)]
    maps, grid = per_bin_maps(size).to(device, dtype), (size, scale)
    values, gradient = values_and_gradient(theirs.ps_roi_pool, maps, boxes, *grid)

    def reading_everything(x, *arguments):
        return theirs.ps_roi_pool(torch.nn.functional.pad(x, (0, 1, 0, 1)), *arguments)

    def whole(x):
        return cvops.ps_roi_pool(x, ours.as_rois(boxes), *grid)

    assert_all_match(
        values_and_gradient(whole, maps), (reading_everything(maps, boxes, *grid), gradient)
    )
    cropped = values_and_gradient(lambda x: whole(x[:, :, :-1, :-1]), maps)
    assert_all_match(
        values_and_gradient(ours.ps_roi_pool, maps, boxes, *grid), (values, cropped[1])
    )


@every_real_device
@pytest.mark.parametrize(
    ("name", "options"), [("PSRoIAlign", ((2, 3), 0.5, 2)), ("PSRoIPool", ((2, 3), 1.0))], ids=str
)
def test_the_hook_keeps_position_sensitive_values_and_gradients(device, name, options):
    layer, maps = getattr(theirs, name)(*options), per_bin_maps((2, 3)).to(device)
    boxes = off_the_grid(device)
    expected = values_and_gradient(layer, maps, boxes)
    assert_matches(getattr(ours, name)(*options)(maps, boxes), expected[0])
    ours.install()
    try:
        with record_kernels() as calls:
            assert_all_match(values_and_gradient(layer, maps, boxes), expected)
            assert_matches(layer(maps, boxes), expected[0])
    finally:
        ours.uninstall()
    assert {call.backend for call in calls} == {device}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["compile", "script"])
def test_the_hooked_position_sensitive_pool_compiles(way, fresh_compiler):
    layer, maps = theirs.PSRoIPool(2, 1.0), per_bin_maps(2)
    rois = ours.as_rois([boxes_of(30)])
    expected = values_and_gradient(layer, maps, rois)
    ours.install()
    try:
        if way == "script":
            compiled = torch.jit.script(layer)
        else:
            compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        with record_kernels() as calls:
            assert_all_match(values_and_gradient(compiled, maps, rois), expected)
    finally:
        ours.uninstall()
    # Older torch cannot tell a compilation from an export, so the hook leaves both to torchvision.
    assert bool(calls) == (way == "compile" and torch.__version__ >= "2.7")


@every_real_device
@pytest.mark.parametrize("is_modulated", [False, True])
def test_convolution(device, is_modulated):
    shapes = (2, 6, 7, 8), (2, 36, 4, 9), (4, 3, 3, 2), (4,), (2, 18, 4, 9)
    inputs = [torch.randn(x, dtype=torch.float64) for x in shapes[: 3 + 2 * is_modulated]]

    def call(convolve, x, offset, weight, bias=None, mask=None):
        return convolve(x, offset, weight, bias, (2, 1), (1, 2), (1, 3), mask)

    agree("deform_conv2d", device, inputs, call)


@every_real_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_new_layers_offsets_learn_at_the_border_too(device, dtype):
    inputs = torch.randn(2, 3, 4, 5), torch.zeros(2, 18, 4, 5), torch.randn(2, 3, 3, 3)
    agree("deform_conv2d", device, [x.to(dtype) for x in inputs], lambda f, *x: f(*x, padding=1))


@every_real_device
@pytest.mark.parametrize("threshold", [0, 0.2, 0.25, 1 / 3, 0.5, 0.6, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_suppression(device, threshold, dtype):
    boxes, scores = boxes_of(600, device, dtype), torch.randint(-9, 9, (600,)).to(device, dtype)
    scores[::50], scores[1::100] = torch.nan, -torch.inf
    with record_kernels() as calls:
        kept = ours.nms(boxes, scores, threshold)
    assert [call.backend for call in calls] == [device]
    assert torch.equal(kept, theirs.nms(boxes, scores, threshold))


@every_real_device
@pytest.mark.parametrize("count", [0, 300])
def test_suppression_by_class(device, count):
    boxes, scores = boxes_of(count, device) + 5, torch.rand(count, device=device).double()
    for classes in torch.randint(4, (count,), device=device), (scores * 99).round() % 3 * 1.5:
        args = boxes, scores, classes, 0.4
        assert torch.equal(ours.batched_nms(*args), theirs.batched_nms(*args))


@every_real_device
def test_autocast(device):
    x, boxes = (
        torch.randn(1, 2, 9, 9, device=device).bfloat16(),
        [boxes_of(5, device, torch.float32)],
    )
    offset, weight = torch.randn(1, 18, 7, 7, device=device), torch.randn(2, 2, 3, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        aligned, convolved = ours.roi_align(x, boxes, 2), ours.deform_conv2d(x, offset, weight)
    assert_matches(aligned, theirs.roi_align(x.float(), boxes, 2).bfloat16())
    assert_matches(convolved, theirs.deform_conv2d(x.float(), offset, weight).bfloat16())


def test_a_layer_starts_as_torchvisions_does():
    layers = []
    for module in ours, theirs:
        torch.manual_seed(0)
        layers.append(module.DeformConv2d(4, 6, (3, 2), groups=2))
    torch.testing.assert_close(*(each.state_dict() for each in layers))


class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.align = theirs.DeformConv2d(2, 2, 1), theirs.RoIAlign(2, 1.0, 2)
        self.pool = theirs.RoIPool(2, 1.0)

    def forward(self, x, rois):
        x = self.convolve(x, x)
        kept = theirs.nms(rois[:, 1:], rois[:, 3], 0.5)
        return self.align(x, rois) + self.pool(x, rois), kept


def head_and_inputs():
    rois = torch.tensor([[0.0, 1, 1, 6, 7], [0, 1, 1, 6.5, 7], [0, 0, 2, 3, 4]])
    return Head(), (torch.randn(1, 2, 9, 9), rois)


OPS = {"deform_conv", "nms", "roi_align", "roi_pool_rounded"}


@every_real_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_hook_pools_a_pyramid_at_once(device, dtype):
    pool = theirs.MultiScaleRoIAlign(["a", "b", "c"], 3, 2, canonical_scale=8, canonical_level=1)
    boxes = [boxes_of(count, device, dtype) for count in (150, 0, 90)]
    maps = {x: torch.randn(3, 4, n, n).to(device, dtype) for x, n in zip("abc", (32, 16, 8))}
    leaves = [each.requires_grad_() for each in maps.values()]

    def results():
        pooled = pool(maps, boxes, [(32, 32)] * 3)
        return pooled, *torch.autograd.grad(pooled, leaves, pooled.detach())

    expected = results()
    ours.install()
    try:
        with record_kernels() as calls:
            assert_all_match(results(), expected)
    finally:
        ours.uninstall()
    assert [(call.op, call.backend) for call in calls] == [("pyramid_roi_align", device)] * 2


def test_the_hook_keeps_a_function_that_the_program_has_replaced(monkeypatch):
    monkeypatch.setattr(theirs.boxes, "nms", lambda *_: "the program's")
    patched = ours.install()
    result = theirs.boxes.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    ours.uninstall()
    assert result == "the program's" and "torchvision.ops.boxes.batched_nms" in patched


def test_the_hook_reaches_built_models_and_can_be_undone():
    (head, inputs), original = head_and_inputs(), theirs.nms
    with record_kernels() as calls:
        assert ours.install() == ours.install()
        actual = head(*inputs)
        assert pickle.loads(pickle.dumps(theirs.nms)) is theirs.nms
        ours.uninstall()
        expected = head(*inputs)
    assert sorted(call.op for call in calls) == sorted(OPS)
    assert theirs.nms is original
    assert_all_match(actual, expected)


STORING = {
    "script": lambda head, _: torch.jit.script(head),
    "trace": torch.jit.trace,
    "export": lambda head, inputs: torch.export.export(head, inputs).module(),
    "strict export": lambda head, inputs: torch.export.export(head, inputs, strict=True).module(),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", STORING)
def test_what_is_stored_needs_no_cvops(hooked, way):
    head, inputs = head_and_inputs()
    stored = STORING[way](head, inputs)
    with record_kernels() as calls:
        actual = stored(*inputs)
    assert not calls
    assert_all_match(actual, head(*inputs))


def test_a_symbolic_trace_still_sees_leaves(hooked):
    model = torch.fx.symbolic_trace(theirs.RoIAlign(2, 1.0, 2))
    inputs = head_and_inputs()[1]
    assert_matches(copy.deepcopy(model)(*inputs), ours.roi_align(*inputs, 2, 1.0, 2))


@needs_torch("2.11", "fullgraph takes results sized by values")
def test_a_compiled_model_runs_on_cvops(hooked, fresh_compiler):
    head, inputs = head_and_inputs()
    compiled = torch.compile(head, backend="aot_eager", fullgraph=True)
    with record_kernels() as calls:
        actual = compiled(*inputs)
    assert {call.op for call in calls} == OPS
    assert_all_match(actual, head(*inputs))


@pytest.mark.filterwarnings("ignore")
def test_the_hook_leaves_torchvision_its_errors_and_other_devices(hooked):
    x, rois = head_and_inputs()[1]
    with pytest.raises(RuntimeError, match="boxes should be a 2d tensor"):
        theirs.nms(rois[0], rois[0], 0.5)
    with pytest.raises(AssertionError, match=r"Tensor\[K, 5\]"):
        theirs.roi_align(x, rois[:, 1:], 2)
    with pytest.raises(ValueError, match="image index 3"):
        theirs.roi_align(x, rois + 3, 2)
    assert theirs.roi_align(x.to("meta"), rois.to("meta"), 2).shape == (3, 2, 2, 2)


def test_the_hook_accepts_what_only_torchvision_does(hooked):
    (x, rois), none = head_and_inputs()[1], torch.tensor([])
    with record_kernels() as calls:
        assert theirs.roi_align(x, rois, torch.tensor([2, 3])).shape == (3, 2, 2, 3)
        assert theirs.roi_align(x, rois[:1], 1, 1.0, 1025).isfinite().all()
        assert theirs.batched_nms(none, none, none, 0.5).tolist() == []
        assert theirs.nms(rois[:, 1:], rois[:, 3], torch.nan).numel() == 3
        weight, stride = torch.ones(1, 2, 1, 1), torch.tensor([1, 1])
        assert theirs.deform_conv2d(x, x, weight, stride=stride).shape == (1, 1, 9, 9)
    assert not calls


def test_an_error_inside_cvops_is_not_hidden(hooked, monkeypatch):
    monkeypatch.setattr(ours, "as_rois", lambda boxes: boxes.misspelt)
    with pytest.raises(AttributeError, match="misspelt"):
        theirs.roi_align(*head_and_inputs()[1], 2)


@slow
@pytest.mark.filterwarnings("ignore")
def test_mask_rcnn_runs_on_cvops_and_still_scripts(hooked):
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None, min_size=96, max_size=96, box_score_thresh=0.0
    ).eval()
    images = [torch.rand(3, 96, 96)]
    with record_kernels() as calls:
        actual = model(images)[0]
    assert {call.op for call in calls} == {"nms", "pyramid_roi_align"}
    torch.jit.save(torch.jit.script(model), file := io.BytesIO())
    assert b"cvops" not in file.getvalue()
    assert actual["masks"].shape[1:] == (1, 96, 96)


X, BOX = torch.ones(1, 1, 3, 3), torch.tensor([[0.0, 0, 2, 2]])
ROI, OFFSET = torch.nn.functional.pad(BOX, (1, 0)), torch.zeros(1, 18, 1, 1)


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("roi_align", (X, [BOX], 2), {}),
        ("roi_align", (X,), {"boxes": ROI, "output_size": 2}),
        ("roi_align", (X, ROI, 2, 1.0, -1, True), {}),
        ("roi_pool", (X, [BOX], 2), {}),
        ("ps_roi_align", (X, [BOX], 1), {}),
        ("ps_roi_pool", (X,), {"boxes": ROI, "output_size": 1}),
        ("batched_nms", (BOX, BOX[:, 0], BOX[:, 0].long(), 0.5), {}),
        ("batched_nms", (BOX, BOX[:, 0], BOX[:, 0].long()), {"iou_threshold": 0.5}),
        ("deform_conv2d", (X, OFFSET, X, torch.ones(1)), {}),
        ("deform_conv2d", (X, OFFSET, X, None, 1, 0), {}),
        ("deform_conv2d", (X, OFFSET, X), {"bias": torch.ones(1)}),
        ("deform_conv2d", (X, OFFSET, X), {"mask": OFFSET[:, :9]}),
    ],
)
def test_a_call_in_torchvisions_manner_is_pointed_there(name, args, keywords):
    with pytest.raises((TypeError, ValueError), match=f"cvops.compat.torchvision.{name}"):
        getattr(cvops, name)(*args, **keywords)
    assert_matches(getattr(ours, name)(*args, **keywords), getattr(theirs, name)(*args, **keywords))
