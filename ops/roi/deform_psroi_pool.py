"""Deformable position-sensitive RoI pooling (Zhu et al., "Deformable ConvNets v2", 2019).

Its published names are in `cvops.compat.dcnv2`.
"""

from __future__ import annotations

from torch import Tensor, nn

from cvops.ops.core._arguments import describe, linear_in_first
from cvops.ops.roi import _roi
from cvops.registry import Operator
from cvops.registry.checks import FLOAT_DTYPES, check_finite, check_range, check_tensor


def _check(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    group_size: int,
    part_size: int,
    sample_per_part: int,
    trans_std: float,
) -> None:
    check_range("pooled_size", pooled_size, 1, _roi.MAX_OUTPUT_SIDE)
    check_range("group_size", group_size, 1, _roi.MAX_OUTPUT_SIDE)
    check_range("part_size", part_size, 1, _roi.MAX_OUTPUT_SIDE)
    check_range("sample_per_part", sample_per_part, 1, _roi.MAX_SAMPLING_RATIO)
    check_finite("trans_std", trans_std)
    _roi.check_boxes(input, rois, (pooled_size, pooled_size), spatial_scale)
    if input.shape[1] != output_dim * group_size**2:
        raise ValueError(
            f"input has {input.shape[1]} channels; "
            f"expected output_dim * group_size**2 = {output_dim * group_size**2}"
        )
    if offset is not None:
        axes, sizes = "K, 2 * classes, T, T", (rois.shape[0], None, part_size, part_size)
        channels = check_tensor("offset", offset, FLOAT_DTYPES, axes, *sizes)[1]
        if channels == 0 or channels % 2 or output_dim % (channels // 2):
            raise ValueError(
                f"offset has {channels} channels; "
                f"expected twice a number of classes that divides output_dim={output_dim}"
            )


def _output(*, input: Tensor, rois: Tensor, pooled_size: int, output_dim: int) -> Tensor:
    return input.new_empty(rois.shape[0], output_dim, pooled_size, pooled_size)


def _multiply_adds(*, rois: Tensor, pooled_size: int, output_dim: int, sample_per_part: int) -> int:
    return _roi.multiply_adds(rois, output_dim, (pooled_size, pooled_size), sample_per_part)


deform_psroi_pool = Operator(
    "deform_psroi_pool",
    "Tensor input, Tensor rois, Tensor? offset, float spatial_scale, SymInt pooled_size, "
    "SymInt output_dim, int group_size, SymInt part_size, int sample_per_part, float trans_std",
    differentiable=("input", "offset"),
    feature_maps=("input",),
    check=_check,
    check_values=_roi.check_images,
    output=_output,
    saves=linear_in_first,
    multiply_adds=_multiply_adds,
)


def _DeformRoIPooling(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    pooled_size: int,
    output_dim: int,
    no_trans: bool,
    group_size: int = 1,
    part_size: int | None = None,
    sample_per_part: int = 4,
    trans_std: float = 0.0,
) -> Tensor:
    """Averages bilinear samples in movable bins, each of which reads its own group of channels.

    Args:
        input: (N, output_dim * G * G, H, W).
        rois: (K, 5) as (image index, x1, y1, x2, y2). Corners are rounded, with halves away from
            zero.
        offset: (K, 2 * classes, T, T), with x before y, or None. Each class moves an equal share of
            the result's channels.
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        pooled_size: P, the bins along each side of a box.
        output_dim: the result's channels.
        no_trans: whether to leave the bins where they are, and use no offsets.
        group_size: G. A box is divided into G x G regions, and each reads its own channels.
        part_size: T, by default P. A box is divided into T x T parts, and each has its own offset.
        sample_per_part: the samples along each side of a bin. Those more than half a pixel off the
            map are not counted.
        trans_std: an offset of 1 moves a bin by this fraction of its box's width or height.

    Returns:
        (K, output_dim, P, P) in the dtype of `input`.

    Example:
        >>> import torch
        >>> input = torch.arange(4.0).view(1, 4, 1, 1).expand(1, 4, 6, 6)
        >>> box = torch.tensor([[0.0, 1, 1, 4, 4]])
        >>> _DeformRoIPooling(input, box, None, 1.0, 2, 1, no_trans=True, group_size=2)
        tensor([[[[0., 1.],
                  [2., 3.]]]])
    """
    parts = pooled_size if part_size is None else part_size
    options = spatial_scale, pooled_size, output_dim, group_size, parts, sample_per_part, trans_std
    return deform_psroi_pool(input, rois, None if no_trans else offset, *options)


class DeformRoIPooling(nn.Module):
    """The DCNv2 extension's position-sensitive RoI pooling, whose offsets the caller supplies.

    Each bin is moved by an offset, and averages bilinear samples of its own group of channels. This
    is `_DeformRoIPooling` as a layer.

    Args:
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        pooled_size: P, the bins along each side of a box.
        output_dim: the result's channels.
        no_trans: whether to leave the bins where they are, and use no offsets.
        group_size: G. A box is divided into G x G regions, and each reads its own channels.
        part_size: T, by default P. A box is divided into T x T parts, and each has its own offset.
        sample_per_part: the samples along each side of a bin. Those more than half a pixel off the
            map are not counted.
        trans_std: an offset of 1 moves a bin by this fraction of its box's width or height.

    Shape:
        - Input: `input` (N, output_dim * G * G, H, W), `rois` (K, 5) as (image index, x1, y1, x2,
            y2), and `offset` (K, 2 * classes, T, T) or None.
        - Output: (K, output_dim, P, P).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> input = torch.arange(4.0).view(1, 4, 1, 1).expand(1, 4, 6, 6)
        >>> layer = DeformRoIPooling(1.0, 2, output_dim=1, no_trans=True, group_size=2)
        >>> layer(input, torch.tensor([[0.0, 1, 1, 4, 4]]), None).flatten()
        tensor([0., 1., 2., 3.])
    """

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
    ) -> None:
        super().__init__()
        self.spatial_scale, self.pooled_size = spatial_scale, pooled_size
        self.output_dim, self.no_trans, self.group_size = output_dim, no_trans, group_size
        self.part_size = pooled_size if part_size is None else part_size
        self.sample_per_part, self.trans_std = sample_per_part, trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None) -> Tensor:
        sizes = self.spatial_scale, self.pooled_size, self.output_dim, self.no_trans
        sampling = self.group_size, self.part_size, self.sample_per_part, self.trans_std
        return _DeformRoIPooling(input, rois, offset, *sizes, *sampling)

    def extra_repr(self) -> str:
        sampling = "group_size", "part_size", "sample_per_part", "trans_std"
        return describe(self, "spatial_scale", "pooled_size", "output_dim", "no_trans", *sampling)


class DeformRoIPoolingPack(DeformRoIPooling):
    """The DCNv2 extension's position-sensitive RoI pooling that predicts its own offsets.

    The layer pools once without offsets, predicts an offset and a weight for each bin from the
    result, and pools again. So `part_size` must equal `pooled_size`. With `no_trans` it only pools
    once.

    Args:
        spatial_scale: multiplies the boxes' coordinates to give the map's.
        pooled_size: P, the bins along each side of a box.
        output_dim: the result's channels.
        no_trans: whether to leave the bins where they are, and use no offsets.
        group_size: G. A box is divided into G x G regions, and each reads its own channels.
        part_size: T, by default P. A box is divided into T x T parts, and each has its own offset.
        sample_per_part: the samples along each side of a bin. Those more than half a pixel off the
            map are not counted.
        trans_std: an offset of 1 moves a bin by this fraction of its box's width or height.
        deform_fc_dim: the width of the two hidden layers that predict the offsets and weights.

    Shape:
        - Input: `input` (N, output_dim * G * G, H, W), and `rois` (K, 5) as (image index, x1, y1,
            x2, y2).
        - Output: (K, output_dim, P, P).

    State dict:
        `weight` and `bias` of `offset_mask_fc.0`, `offset_mask_fc.2` and `offset_mask_fc.4`. With
        `no_trans` there are no keys.

    Example:
        >>> import torch
        >>> layer = DeformRoIPoolingPack(1.0, 2, output_dim=1, no_trans=False, deform_fc_dim=8)
        >>> pooled = layer(torch.ones(1, 1, 6, 6), torch.tensor([[0.0, 1, 1, 4, 4]]))
        >>> pooled.flatten().tolist()  # a new layer weights each bin by 0.5
        [0.5, 0.5, 0.5, 0.5]
    """

    def __init__(
        self,
        spatial_scale: float,
        pooled_size: int,
        output_dim: int,
        no_trans: bool,
        group_size: int = 1,
        part_size: int | None = None,
        sample_per_part: int = 4,
        trans_std: float = 0.0,
        deform_fc_dim: int = 1024,
    ) -> None:
        sampling = group_size, part_size, sample_per_part, trans_std
        super().__init__(spatial_scale, pooled_size, output_dim, no_trans, *sampling)
        self.deform_fc_dim = deform_fc_dim
        if no_trans:
            return
        if self.part_size != pooled_size:
            raise ValueError(
                f"DeformRoIPoolingPack: part_size is {part_size}; "
                f"expected pooled_size={pooled_size}, as it predicts an offset for each bin"
            )
        bins, hidden = pooled_size**2, deform_fc_dim
        self.offset_mask_fc = _roi.perceptron(output_dim * bins, hidden, hidden, 3 * bins)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        in_place = super().forward(input, rois, None)
        if self.no_trans:
            return in_place
        predicted = self.offset_mask_fc(in_place.flatten(1)).unflatten(
            1, (3, self.pooled_size, self.pooled_size)
        )
        offset, logit = predicted.split([2, 1], 1)
        return super().forward(input, rois, offset) * logit.sigmoid()
