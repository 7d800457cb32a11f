"""DCNv3 and DCNv4, against their definition written out with grid_sample."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_all_match, every_real_backend, running_on

from cvops import DCNv3, DCNv4, dcnv3, dcnv4
from cvops.testing import assert_matches

WINDOWS = [
    ((3, 3), (1, 1), (1, 1), (1, 1), 2, 1.0, False),
    ((3, 3), (1, 1), (1, 1), (1, 1), 2, 2.0, True),
    ((2, 5), (2, 1), (0, 3), (2, 1), 3, 0.7, False),
    ((5, 3), (1, 3), (4, 1), (1, 2), 1, 1.5, True),
]


def reference(input, offset, mask, kernel, stride, padding, dilation, groups, scale, no_centre):
    (kh, kw), (_, height, width, _) = kernel, input.shape
    taps = [(i, j) for i in range(kw) for j in range(kh)]
    taps = torch.tensor([x for x in taps if not (no_centre and x == (kw // 2, kh // 2))])
    step, pad, gap, size = (torch.tensor(x[::-1]) for x in (stride, padding, dilation, kernel))
    middle = gap * (size - 1) // 2
    pixels = torch.meshgrid(*map(torch.arange, offset.shape[2:0:-1]), indexing="xy")
    centres = (torch.stack(pixels, -1) * step - pad + middle)[:, :, None, None]
    points = centres + scale * (taps * gap - middle + offset.unflatten(-1, (groups, -1, 2)))
    grid = (2 * points + 1) / torch.tensor([width, height]) - 1
    results = []
    for g, maps in enumerate(input.permute(0, 3, 1, 2).chunk(groups, 1)):
        samples = F.grid_sample(maps, grid[:, :, :, g].flatten(1, 2), align_corners=False)
        results.append((samples * mask.chunk(groups, -1)[g].flatten(1, 2)[:, None]).sum(-1))
    return torch.cat(results, 1).unflatten(2, offset.shape[1:3]).permute(0, 2, 3, 1)


def packed(offset, mask, groups):
    both = torch.cat([x.unflatten(-1, (groups, -1)) for x in (offset, mask)], -1).flatten(-2)
    return F.pad(both, (0, -both.shape[-1] % 8), value=torch.nan)


def through_dcnv4(input, offset, mask, *window):
    return dcnv4(input, packed(offset, mask, window[4]), *window)


@every_real_backend
@pytest.mark.parametrize("op", [dcnv3, through_dcnv4])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_the_definition(device, backend, op, window):
    kernel, stride, padding, dilation, groups, _, no_centre = window
    axes = zip((9, 8), kernel, stride, padding, dilation)
    sides = [(side + 2 * p - d * (k - 1) - 1) // s + 1 for side, k, s, p, d in axes]
    taps = groups * (kernel[0] * kernel[1] - no_centre)
    shapes = (2, 9, 8, 12), (2, *sides, 2 * taps), (2, *sides, taps)
    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    expected = reference(*inputs, *window)
    grad = torch.randn_like(expected)
    with running_on(backend):
        actual = op(*(x.to(device) for x in inputs), *window).cpu()
        gradients = torch.autograd.grad(actual, inputs, grad)
    assert_all_match([actual, *gradients], [expected, *torch.autograd.grad(expected, inputs, grad)])


@every_real_backend
def test_a_new_layers_taps_lie_on_pixels_whatever_the_width(tensor):
    """Dividing by a width of 49 and multiplying again would land some in the cell before."""
    squares = tensor(torch.arange(49.0).square().view(1, 1, 49, 1))
    offset = tensor(torch.zeros(1, 1, 49, 2)).requires_grad_()
    result = dcnv3(squares, offset, torch.ones_like(squares), 1, 1, 0)
    result.sum().backward()
    assert torch.equal(result, squares)
    assert offset.grad[0, 0, :48, 0].tolist() == [2 * x + 1 for x in range(48)]


def keys(*layers):
    return {f"{layer}.{name}" for layer in layers for name in ("weight", "bias")}


BLEND = {"center_feature_scale_proj_weight", "center_feature_scale_proj_bias"}
V3 = keys("dw_conv.0", "offset", "mask", "input_proj", "output_proj")
STATISTICS = {f"dw_conv.1.0.{x}" for x in ("running_mean", "running_var", "num_batches_tracked")}


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (DCNv3, {}, V3 | keys("dw_conv.1.1")),
        (DCNv3, {"norm_layer": "BN"}, V3 | keys("dw_conv.1.0") | STATISTICS),
        (DCNv3, {"center_feature_scale": True}, V3 | keys("dw_conv.1.1") | BLEND),
        (DCNv4, {}, keys("offset_mask", "value_proj", "output_proj")),
        (DCNv4, {"output_bias": False}, keys("offset_mask", "value_proj") | {"output_proj.weight"}),
        (
            DCNv4,
            {"without_pointwise": True, "dw_kernel_size": 5},
            keys("offset_mask", "offset_mask_dw"),
        ),
    ],
)
def test_the_keys_of_checkpoints(kind, options, expected):
    assert set(kind(**options).state_dict()) == expected


def test_a_new_dcnv3_averages_its_window_and_so_does_one_that_is_reset():
    layer, input = DCNv3(8, group=2), torch.randn(2, 5, 6, 8)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    layer._reset_parameters()
    for each in layer, DCNv3(8, group=2):
        means = F.avg_pool2d(each.input_proj(input).permute(0, 3, 1, 2), 3, 1, 1)
        assert_matches(each(input), each.output_proj(means.permute(0, 2, 3, 1)))


@pytest.mark.parametrize("kind", [DCNv3, DCNv4])
def test_a_window_that_changes_the_size_is_refused(kind):
    input = torch.ones(1, 4, 4, 64)
    with pytest.raises(ValueError, match="offset"):
        kind(stride=2)(input if kind is DCNv3 else input.flatten(1, 2))
