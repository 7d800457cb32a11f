"""The DCNv2 extension does not dilate a Pack's offset layer, and checkpoints were trained so."""

import pytest
import torch
import torch.nn.functional as F

import cvops
from cvops.compat import dcnv2
from cvops.compat._adapters.images.dcn import dcnv2 as extension


def as_trained(layer, x, predicted):
    """The kernel takes planes of the result's size from the start of each image's memory."""
    offset, mask = predicted[:, :18], predicted[:, 18:].sigmoid()
    planes = [each.flatten(1)[:, : each.shape[1] * 30].view(2, -1, 5, 6) for each in (offset, mask)]
    return cvops.modulated_deform_conv2d(x, *planes, layer.weight, layer.bias, 1, 2, 2)


@pytest.mark.parametrize("kind", [dcnv2.DCN, dcnv2.ModulatedDeformConv2dPack])
def test_a_dilated_pack(kind):
    layer, x = kind(3, 4, 3, 1, 2, 2), torch.randn(2, 3, 5, 6)
    offsets = layer.conv_offset_mask
    torch.nn.init.normal_(offsets.weight, std=0.3)
    expected = as_trained(layer, x, F.conv2d(x, offsets.weight, offsets.bias, padding=2))
    torch.testing.assert_close(layer(x), expected)


def test_the_extension_beneath_a_projects_own_pack():
    layer, x = dcnv2.DCNv2(3, 4, 3, 1, 2, 2), torch.randn(2, 3, 5, 6)
    predicted = torch.randn(2, 27, 7, 8, requires_grad=True)
    expected = as_trained(layer, x, predicted)
    planes, sizes = (predicted[:, :18], predicted[:, 18:].sigmoid()), (3, 3, 1, 1, 2, 2, 2, 2, 1)
    with torch.no_grad():
        tensors = x, layer.weight, layer.bias, *planes
        found = extension.dcn_v2_forward(*tensors, *sizes)
        gradients = extension.dcn_v2_backward(*tensors, found, *sizes)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(planes, predicted, gradients[1:3]),
        torch.autograd.grad(expected, predicted, found),
    )
