"""Every public layer, small, with inputs for any number of images or boxes."""

import torch

import cvops
from cvops.compat import dcnv2, stylegan2


def maps(*channels, sides=(5, 6)):
    return lambda count: tuple(torch.randn(count, each, *sides) for each in channels)


def boxes(*offset_shape, columns=5):
    def inputs(count):
        rois = torch.tensor([0, 1.2, 1.4, 4.3, 3.1, 0.5])[:columns].repeat(count, 1)
        rois[:, 1:] += torch.rand(count, columns - 1)
        offset = [torch.randn(count, *offset_shape)] if offset_shape else []
        return torch.randn(1, 4, 5, 6), rois, *offset

    return inputs


def labelled(count):
    return torch.randn(count, 4), torch.randint(4, (count,))


def attending(count):
    points, levels = torch.rand(1, count, 1, 2), (torch.tensor([[5, 6]]), torch.tensor([0]))
    query, value = torch.randn(count, 1, 4), torch.randn(30, 1, 4)
    return query, None, value, None, None, None, points, *levels


VOLUME = {"sides": (3, 4, 5)}
CONVOLUTION = 4, 6, 3, 1, 1

# By class: its arguments, and what makes those of a call.
LAYERS = {
    cvops.CARAFE: ((3, 1, 1), maps(4, 9)),
    cvops.CARAFEPack: ((4, 2), maps(4)),
    cvops.DeformConv2d: (CONVOLUTION, maps(4, 18)),
    cvops.DeformConv2dPack: (CONVOLUTION, maps(4)),
    cvops.DeformConv3d: (CONVOLUTION, maps(4, 81, **VOLUME)),
    cvops.DeformRoIPool: ((2,), boxes(2, 2, 2)),
    cvops.DeformRoIPoolPack: ((2, 4, 8), boxes()),
    cvops.FusedBiasLeakyReLU: ((4,), maps(4)),
    cvops.MaskedConv2d: (CONVOLUTION, lambda n: (torch.randn(n, 4, 5, 6), torch.randn(n, 5, 6))),
    cvops.ModulatedDeformConv2d: (CONVOLUTION, maps(4, 18, 9)),
    cvops.ModulatedDeformConv2dPack: (CONVOLUTION, maps(4)),
    cvops.ModulatedDeformRoIPoolPack: ((2, 4, 8), boxes()),
    cvops.MultiScaleDeformableAttention: ((4, 2, 1, 2, 64, 0.0), attending),
    cvops.PSAMask: (("collect", 2), maps(4)),
    cvops.RoIAlign: ((2,), boxes()),
    cvops.RoIAlignRotated: ((2, 1.0), boxes(columns=6)),
    cvops.RoIPool: ((2,), boxes()),
    cvops.SigmoidFocalLoss: ((2.0, 0.25, torch.tensor([1.0, 2, 3, 4])), labelled),
    cvops.SoftmaxFocalLoss: ((2.0, 0.25), labelled),
    cvops.TINShift: ((), lambda n: (torch.randn(n, 3, 4, 5), torch.randint(-1, 2, (n, 2)))),
    dcnv2.DeformConv2d: (CONVOLUTION, maps(4, 18)),
    dcnv2.DeformConv2dPack: (CONVOLUTION, maps(4)),
    dcnv2.DeformConv3d: (CONVOLUTION, maps(4, 81, **VOLUME)),
    dcnv2.DeformConv3dPack: (CONVOLUTION, maps(4, **VOLUME)),
    dcnv2.DeformRoIPooling: ((1.0, 2, 4, False, 1, 2, 2, 0.1), boxes(2, 2, 2)),
    dcnv2.DeformRoIPoolingPack: ((1.0, 2, 4, False, 1, 2, 2, 0.1, 8), boxes()),
    dcnv2.ModulatedDeformConv2d: (CONVOLUTION, maps(4, 18, 9)),
    dcnv2.ModulatedDeformConv2dPack: (CONVOLUTION, maps(4)),
    stylegan2.FusedLeakyReLU: ((4,), maps(4)),
}


def name_of(kind):
    return f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"


def build(kind):
    """With no parameter left at zero, so that every one matters."""
    layer = kind(*LAYERS[kind][0])
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def inputs_of(kind, count):
    return LAYERS[kind][1](count)
