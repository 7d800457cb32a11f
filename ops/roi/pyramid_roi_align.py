"""RoI align over a feature pyramid (Lin et al., "Feature Pyramid Networks", 2017)."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, fx

from cvops.ops.core._arguments import Size, per_axis
from cvops.ops.roi import _roi
from cvops.registry import Operator
from cvops.registry.checks import INTEGER_DTYPES, check_finite, check_tensor

# An operator cannot be declared with a list of tensors, so this one has an argument for each map.
_MAX_LEVELS = 8
_MAPS = tuple(f"map{i}" for i in range(_MAX_LEVELS))


def _check(
    map0: Tensor,
    rois: Tensor,
    levels: Tensor | None,
    map1: Tensor | None,
    map2: Tensor | None,
    map3: Tensor | None,
    map4: Tensor | None,
    map5: Tensor | None,
    map6: Tensor | None,
    map7: Tensor | None,
    output_size: Sequence[int],
    spatial_scales: Sequence[float],
    sampling_ratio: int,
    aligned: bool,
    finest_scale: float,
) -> None:
    slots = map0, map1, map2, map3, map4, map5, map6, map7
    given = [each for each in slots if each is not None]
    if len(spatial_scales) != len(given) or any(each is None for each in slots[: len(given)]):
        raise ValueError(
            f"spatial_scales is {list(spatial_scales)}; "
            f"expected one for each of {len(given)} maps in a row"
        )
    for level, (maps, scale) in enumerate(zip(given, spatial_scales)):
        _roi.check_boxes(maps, rois, output_size, scale)
        if maps.dtype != map0.dtype or maps.shape[:2] != map0.shape[:2]:
            raise ValueError(
                f"features[{level}] is {maps.dtype} of shape {tuple(maps.shape)}; "
                f"expected the first's {map0.dtype}, N={map0.shape[0]} and C={map0.shape[1]}"
            )
    if levels is not None:
        check_tensor("levels", levels, INTEGER_DTYPES, "K", rois.shape[0])
    _roi.check_sampling_ratio(sampling_ratio)
    check_finite("finest_scale", finest_scale)


operator = Operator(
    "pyramid_roi_align",
    f"Tensor map0, Tensor rois, Tensor? levels, {', '.join(f'Tensor? {x}' for x in _MAPS[1:])}, "
    "SymInt[2] output_size, float[] spatial_scales, int sampling_ratio, bool aligned, "
    "float finest_scale",
    differentiable=_MAPS,
    feature_maps=_MAPS,
    check=_check,
    check_values=_roi.check_images,
    output=lambda *, map0, rois, output_size: _roi.pooled_output(
        input=map0, rois=rois, output_size=output_size
    ),
    saves=("rois", "levels"),
    multiply_adds=lambda *, map0, rois, output_size, sampling_ratio: _roi.multiply_adds(
        rois, map0.shape[1], output_size, sampling_ratio
    ),
)


@fx.wrap
def pyramid_roi_align(
    features: Sequence[Tensor],
    rois: Tensor,
    output_size: Size,
    spatial_scales: Sequence[float],
    sampling_ratio: int = 0,
    aligned: bool = True,
    finest_scale: float = 56.0,
    levels: Tensor | None = None,
) -> Tensor:
    """Computes the average of `roi_align` for each box, on the pyramid level that suits its size.

    It replaces a loop over the levels, and never synchronises with the GPU.

    Args:
        features: up to eight maps (N, C, H, W), finest first, which differ only in H and W.
        rois: (K, 5) as (image index, x1, y1, x2, y2). They get no gradient.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scales: for each map, the factor that turns the boxes' coordinates into the map's.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.
        finest_scale: a box goes to level `floor(log2(sqrt(area) / finest_scale))`, or to the
            nearest level that exists. A box whose area is negative or NaN gives zeros.
        levels: (K,) integers that choose each box's level, in place of that rule. A box whose level
            does not exist gives zeros.

    Returns:
        (K, C, ph, pw) in the maps' dtype, in the order of the boxes.

    Example:
        >>> import torch
        >>> features = torch.full((1, 1, 64, 64), 1.0), torch.full((1, 1, 32, 32), 2.0)
        >>> rois = torch.tensor([[0.0, 0, 0, 112, 112], [0, 0, 0, 111, 111]])
        >>> pyramid_roi_align(features, rois, 1, (1 / 4, 1 / 8), 2).flatten()
        tensor([2., 1.])
    """
    if isinstance(features, Tensor) or not 1 <= len(features) <= _MAX_LEVELS:
        given = "a tensor" if isinstance(features, Tensor) else f"{len(features)} maps"
        raise ValueError(
            f"pyramid_roi_align: features is {given}; expected a list of 1 to {_MAX_LEVELS}"
        )
    others = *features[1:], *[None] * (_MAX_LEVELS - len(features))
    options = per_axis(output_size), spatial_scales, sampling_ratio, aligned, finest_scale
    return operator(features[0], rois, levels, *others, *options)
