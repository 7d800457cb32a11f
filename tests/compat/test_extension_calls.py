"""Each stand-in, called as its project's autograd Function calls it, against cvops' own form."""

import math
from contextlib import contextmanager

import pytest
import torch
from support import assert_all_match, every_real_device

import cvops
from cvops.compat import dcnv2 as dcnv2_layers
from cvops.compat._adapters._shared import attention, deform_conv
from cvops.compat._adapters.images.dcn import dcnv2, dcnv3, dcnv4
from cvops.compat._adapters.images.detectron2 import extension as detectron2
from cvops.compat._adapters.images.stylegan import rosinality as stylegan2
from cvops.compat._adapters.libraries.mmcv import extension as mmcv
from cvops.compat._extensions import dcnv4_package
from cvops.testing import assert_matches, record_kernels

pytestmark = every_real_device

# Heights differ from widths throughout, so that a swap shows.
KERNEL, STRIDE, PADDING, DILATION = (3, 2), (2, 1), (1, 2), (1, 3)
HEIGHT_FIRST = (*KERNEL, *STRIDE, *PADDING, *DILATION)
WIDTH_FIRST = tuple(HEIGHT_FIRST[i ^ 1] for i in range(8))
SIDES, OUTPUT_SIDES = (7, 8), (4, 9)


@pytest.fixture
def draw(device):
    return lambda *shape: torch.randn(shape, dtype=torch.float64, device=device)


@contextmanager
def natively(device, *passes):
    with record_kernels() as calls, torch.no_grad():
        yield
    assert [tuple(call)[1:] for call in calls] == [(device, each) for each in passes]


def expect(function, *inputs):
    """A gradient for the result, then the result and each input's gradient."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    with cvops.use_backend("python"):
        result = function(*inputs)
    grad = torch.randn_like(result)
    return grad, [result, *torch.autograd.grad(result, inputs, grad)]


@pytest.fixture
def pyramid(draw, device):
    shapes, starts = (
        torch.tensor([[4, 3], [2, 1]], device=device),
        torch.tensor([0, 12], device=device),
    )
    return draw(2, 14, 2, 4), shapes, starts, draw(2, 5, 2, 2, 3, 2).sigmoid(), draw(2, 5, 2, 2, 3)


def test_attention(device, pyramid):
    value, shapes, starts, *points = pyramid
    grad, expected = expect(
        lambda x, *rest: cvops.ms_deform_attn(x, shapes, starts, *rest), value, *points
    )
    outs = [torch.zeros_like(x) for x in (value, *points)]
    with natively(device, *["forward", "backward"] * 2):
        result = attention.ms_deform_attn_forward(*pyramid, 64)
        gradients = attention.ms_deform_attn_backward(*pyramid, grad, 64)
        mmcvs = mmcv.ms_deform_attn_forward(*pyramid, im2col_step=64)
        mmcv.ms_deform_attn_backward(*pyramid, grad, *outs, im2col_step=64)
    assert_all_match([result, *gradients, mmcvs, *outs], expected * 2)


def test_a_gradient_of_the_wrong_shape_is_refused(pyramid, draw):
    with pytest.raises(ValueError, match="grad"):
        attention.ms_deform_attn_backward(*pyramid, draw(2, 4, 8), 64)


def test_flash_attention(device, pyramid, draw):
    value, shapes, starts = pyramid[:3]
    packed = draw(2, 5, 2, 18).sigmoid()

    def unpacked(value, packed):
        locations, weights = (
            packed[..., :12].reshape(2, 5, 2, 2, 3, 2),
            packed[..., 12:].softmax(-1),
        )
        return cvops.ms_deform_attn(value, shapes, starts, locations, weights.view(2, 5, 2, 2, 3))

    grad, expected = expect(unpacked, value, packed)
    args = value, shapes, starts, packed
    with natively(device, "forward", "forward", "backward"):
        result = dcnv4.flash_deform_attn_forward(*args, 64, 3, 8, 128)
        gradients = dcnv4.flash_deform_attn_backward(*args, grad, 64, 3, 8, 128)
    assert_all_match([result, *gradients], expected)
    assert_matches(dcnv4_package.FlashDeformAttnFunction.apply(*args, 64, 3), expected[0])


def test_flash_attentions_layer_has_no_residual(device, pyramid, draw):
    layer = dcnv4_package.FlashDeformAttn(8, 2, 2, 3).to(device, torch.float64)
    torch.nn.init.zeros_(layer.output_proj.weight)
    assert not layer(draw(2, 5, 8), draw(2, 5, 2, 2), draw(2, 14, 8), *pyramid[1:3]).any()


def named(function, names, values):
    return lambda *tensors: function(*tensors, **dict(zip(names.split(), values)))


@pytest.mark.parametrize("project", [deform_conv, detectron2, mmcv])
def test_deformable_convolution(device, draw, project):
    x, offset, weight = draw(2, 4, *SIDES), draw(2, 48, *OUTPUT_SIDES), draw(6, 2, *KERNEL)
    options = STRIDE, PADDING, DILATION, 2, 4
    grad, expected = expect(
        lambda *inputs: cvops.deform_conv2d(*inputs, *options), x, offset, weight
    )
    out, *gradients = map(torch.zeros_like, expected)
    scratch, sizes = x.new_empty(0), (*WIDTH_FIRST, 2, 4)

    def call(name, *tensors, scale=()):
        function, values = getattr(project, f"deform_conv_{name}"), (*sizes, *scale, 2)
        if project is not mmcv:
            return function(*tensors, *values)
        names = "kW kH dW dH padW padH dilationW dilationH group deformable_group"
        return named(function, f"{names} {'scale' * len(scale)} im2col_step", values)(*tensors)

    last = "backward_filter" if project is detectron2 else "backward_parameters"
    with natively(device, "forward", "backward", "backward"):
        call("forward", x, weight, offset, out, scratch, scratch)
        call("backward_input", x, offset, grad, *gradients[:2], weight, scratch)
        call(last, x, offset, grad, gradients[2], scratch, scratch, scale=[0.5])
    assert_all_match([out, *gradients[:2], 2 * gradients[2]], expected)


@pytest.mark.parametrize("project", [deform_conv, mmcv])
@pytest.mark.parametrize("has_bias", [False, True])
def test_modulated_convolution(device, draw, project, has_bias):
    x, offset, mask = draw(2, 4, *SIDES), draw(2, 48, *OUTPUT_SIDES), draw(2, 24, *OUTPUT_SIDES)
    weight, bias, scratch = draw(6, 2, *KERNEL), draw(6 if has_bias else 1), x.new_empty(0)

    def convolve(x, offset, mask, weight, bias=None):
        options = STRIDE, PADDING, DILATION, 2, 4
        return cvops.modulated_deform_conv2d(x, offset, mask, weight, bias, *options)

    grad, expected = expect(convolve, x, offset, mask, weight, *[bias] * has_bias)
    out, gx, goffset, gmask, gweight, gbias = map(torch.zeros_like, [*expected[:5], bias])
    names = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w"
    names += " group deformable_group with_bias"
    values = *HEIGHT_FIRST, 2, 4, has_bias

    def call(function, *tensors):
        return (
            named(function, names, values)(*tensors)
            if project is mmcv
            else function(*tensors, *values)
        )

    inputs = x, weight, bias, scratch, offset, mask
    with natively(device, "forward", "backward"):
        call(project.modulated_deform_conv_forward, *inputs, out, scratch)
        call(
            project.modulated_deform_conv_backward,
            *inputs,
            scratch,
            gx,
            gweight,
            gbias,
            goffset,
            gmask,
            grad,
        )
    assert_all_match([out, gx, goffset, gmask, gweight, *[gbias] * has_bias], expected)


def test_dcnv2_convolution(device, draw):
    x, offset, mask = draw(2, 4, *SIDES), draw(2, 24, *OUTPUT_SIDES), draw(2, 12, *OUTPUT_SIDES)
    weight, bias, options = draw(6, 4, *KERNEL), draw(6), (STRIDE, PADDING, DILATION, 1, 2)
    grad, expected = expect(
        lambda *inputs: cvops.modulated_deform_conv2d(*inputs, *options),
        x,
        offset,
        mask,
        weight,
        bias,
    )
    with natively(device, "forward", "backward"):
        result = dcnv2.dcn_v2_forward(x, weight, bias, offset, mask, *HEIGHT_FIRST, 2)
        gradients = dcnv2.dcn_v2_backward(x, weight, bias, offset, mask, grad, *HEIGHT_FIRST, 2)
    assert_all_match([result, *gradients], expected)


@pytest.mark.parametrize("no_trans", [0, 1])
def test_dcnv2_pooling(device, draw, no_trans):
    x, offset = draw(2, 8, *SIDES), draw(0) if no_trans else draw(1, 2, 3, 3)
    rois = x.new_tensor([[1, 2, 1, 12, 11]])

    def pool(x, offset=None):
        return dcnv2_layers.dcn_v2_pooling(x, rois, offset, 0.5, 6, 2, no_trans, 2, 3, 4, 0.1)

    grad, expected = expect(pool, x, *[offset] * (1 - no_trans))
    options = no_trans, 0.5, 2, 2, 6, 3, 4, 0.1
    with natively(device, "forward", "backward"):
        result, count = dcnv2.dcn_v2_psroi_pooling_forward(x, rois, offset, *options)
        gradients = dcnv2.dcn_v2_psroi_pooling_backward(grad, x, rois, offset, count, *options)
    assert_all_match([result, *gradients[: 2 - no_trans]], expected)
    assert gradients[1].shape == offset.shape


@pytest.mark.parametrize("version", [(), (0,), (1,)], ids=str)
def test_dcnv3(device, draw, version):
    taps = 2 * (6 - sum(version))
    inputs = draw(2, *SIDES, 8), draw(2, *OUTPUT_SIDES, 2 * taps), draw(2, *OUTPUT_SIDES, taps)
    window = KERNEL, STRIDE, PADDING, DILATION, 2, 1.5, any(version)
    grad, expected = expect(lambda *inputs: cvops.dcnv3(*inputs, *window), *inputs)
    with natively(device, "forward", "backward"):
        result = dcnv3.dcnv3_forward(*inputs, *HEIGHT_FIRST, 2, 4, 1.5, 256, *version)
        gradients = dcnv3.dcnv3_backward(*inputs, *HEIGHT_FIRST, 2, 4, 1.5, grad, 256, *version)
    assert_all_match([result, *gradients], expected)


@pytest.mark.parametrize("softmax", [False, True])
def test_dcnv4(device, draw, softmax):
    x, packed, sizes = draw(2, *SIDES, 8), draw(2, *OUTPUT_SIDES, 32), (*HEIGHT_FIRST, 2, 4, 1.5)

    def unpacked(x, packed):
        offset, mask = packed[..., :30].unflatten(-1, (2, 15)).split([10, 5], -1)
        mask, window = mask.softmax(-1) if softmax else mask, (KERNEL, STRIDE, PADDING, DILATION)
        return cvops.dcnv3(x, offset.flatten(-2), mask.flatten(-2), *window, 2, 1.5, True)

    grad, expected = expect(unpacked, x, packed)
    with natively(device, *["forward"] * (1 + softmax), "backward"):
        result = dcnv4.dcnv4_forward(x, packed, *sizes, 256, 1, 8, 128, softmax)
        gradients = dcnv4.dcnv4_backward(x, packed, *sizes, 256, grad, 1, 8, 128, softmax)
    assert_all_match([result, *gradients], expected)
    if not softmax:
        assert_matches(dcnv4_package.DCNv4Function.apply(x, packed, *sizes, 256, 1), expected[0])


def test_fused_bias_act(device, draw):
    x, bias, grad, absent = draw(2, 3, 4), draw(3), draw(2, 3, 4), draw(0)
    slope = torch.where(x + bias[:, None] > 0, x.new_tensor(1.5), 0.25 * 1.5)
    with natively(device, "forward", "backward", "forward", "backward"):
        result = stylegan2.fused_bias_act(x, bias, absent, 3, 0, 0.25, 1.5)
        first = stylegan2.fused_bias_act(grad, absent, result, 3, 1, 0.25, 1.5)
        second = stylegan2.fused_bias_act(grad, bias, result, 3, 1, 0.25, 1.5)
    expected = [(x + bias[:, None]) * slope, grad * slope, (grad + bias[:, None]) * slope]
    assert_all_match([result, first, second], expected)
    assert_matches(stylegan2.fused_bias_act(x, absent, absent, 1, 0, 0.25, 2), 2 * x)
    with pytest.raises(cvops.compat.Declined):
        stylegan2.fused_bias_act(x, bias, absent, 2, 0, 0.25, 1.5)


@pytest.mark.parametrize("channels", [1, 3])
def test_upfirdn2d(device, draw, channels):
    x, taps = draw(4, *SIDES, channels), draw(3, 4)
    with natively(device, "forward"):
        result = stylegan2.upfirdn2d(x, taps, 2, 3, 1, 2, 1, 2, 3, -1)
    expected = cvops.upfirdn2d(x.permute(0, 3, 1, 2), taps, (2, 3), (1, 2), (1, 2, 3, -1))
    assert_matches(result, expected.permute(0, 2, 3, 1))
    assert result.is_contiguous()


@pytest.fixture
def operators(project):
    project.write("detectron2.__init__", "from . import _C")
    project.run("import detectron2")
    return torch.ops.detectron2


def test_detectron2s_boxes_turn_anticlockwise_by_degrees(device, operators):
    # With y pointing down, the bar at 45 degrees rises to the right, and so covers the square.
    boxes = torch.tensor([[0.0, 0, 20, 2, 45], [0, 0, 20, 2, -45], [5, -5, 1, 1, 0]], device=device)
    with natively(device, "forward", "forward"):
        overlaps = operators.box_iou_rotated(boxes[:2], boxes[2:])
        kept = operators.nms_rotated(boxes[[0, 2]], boxes.new_tensor([0.4, 0.6]), 0.02)
    assert_matches(overlaps, torch.tensor([[1 / 40], [0]]))
    assert kept.tolist() == [1]


def test_detectron2s_rotated_align(device, draw, operators):
    x = draw(2, 3, *SIDES)
    degrees, radians = (x.new_tensor([[1, 8, 6, 7, 4, angle]]) for angle in (30, math.pi / 6))
    grad, expected = expect(lambda x: cvops.roi_align_rotated(x, radians, (2, 3), 0.5, 2), x)
    with natively(device, "forward", "backward"):
        result = operators.roi_align_rotated_forward(x, degrees, 0.5, 2, 3, 2)
        gradient = operators.roi_align_rotated_backward(grad, degrees, 0.5, 2, 3, *x.shape, 2)
    assert_all_match([result, gradient], expected)


def test_mmcvs_boxes(device):
    boxes = torch.tensor([[0.0, 0, 3, 3], [0, 0, 3, 7]], device=device)
    rotated, upright_out, rotated_out = (
        boxes.new_tensor([[0, 0, 2, 2, 0], [0, 0, 2, 4, 0]]),
        *boxes.new_zeros(2, 4),
    )
    with natively(device, *["forward"] * 3):
        kept = mmcv.nms(boxes, boxes.new_tensor([0.1, 0.9]), iou_threshold=0.45, offset=1)
        mmcv.bbox_overlaps(boxes, boxes, upright_out.view(2, 2), mode=1, aligned=False, offset=1)
        mmcv.box_iou_rotated(rotated, rotated, rotated_out, mode_flag=0, aligned=False)
    assert kept.tolist() == [1]
    assert upright_out.tolist() == [1, 1, 0.5, 1]
    assert rotated_out.tolist() == [1, 0.5, 0.5, 1]


def test_mmcvs_focal_loss(device, draw):
    logits, labels = draw(5, 3), torch.tensor([0, 3, 2, 1, 1], device=device)
    grad, expected = expect(
        lambda x: cvops.sigmoid_focal_loss(x, labels, 1.5, 0.3, None, "none"), logits
    )
    losses, slopes = logits.new_zeros(2, 5, 3)
    with natively(device, "forward", "backward"):
        mmcv.sigmoid_focal_loss_forward(logits, labels, draw(0), losses, gamma=1.5, alpha=0.3)
        mmcv.sigmoid_focal_loss_backward(logits, labels, draw(0), slopes, gamma=1.5, alpha=0.3)
    assert_all_match([losses, slopes * grad], expected)
