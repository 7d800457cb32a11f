"""RoI align between two curves (Liu et al., "ABCNet", 2020)."""

from __future__ import annotations

import torch
from torch import Tensor, fx, nn

from cvops.ops.core._arguments import Size, describe, per_axis
from cvops.ops.roi import _roi
from cvops.ops.roi.roi_align_rotated import roi_align_rotated
from cvops.registry.checks import asserted

__all__ = ["BezierAlign", "BezierAlignFunction", "bezier_align"]


@fx.wrap
def bezier_align(
    input: Tensor,
    beziers: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Straightens the region between two cubic Bezier curves, such as a curved line of text.

    The op lays a grid of points between the top and the bottom curve, and averages an upright bin
    around each point. As in mmcv, a bin's size comes from the curves' end points: its width is
    their distance in x divided by pw, and its height is their distance in y divided by ph. So the
    height does not depend on the gap between the curves.

    Args:
        input: (N, C, H, W).
        beziers: (K, 17): the image index, the top curve's four control points (x, y) from start to
            end, and the bottom curve's four from end to start. They get no gradient.
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.

    Returns:
        (K, C, ph, pw) in the dtype of `input`.

    Example:
        >>> import torch
        >>> top, bottom = [0.0, 0, 1, 0, 2, 0, 3, 0], [3.0, 1, 2, 1, 1, 1, 0, 1]
        >>> ramp = torch.arange(4.0).expand(1, 1, 2, 4)
        >>> bezier_align(ramp, torch.tensor([[0, *top, *bottom]]), (1, 3), aligned=False)
        tensor([[[[0., 1., 2.]]]])
    """
    size = per_axis(output_size)
    asserted(_roi.check_boxes)(input, beziers, size, spatial_scale, 17)
    (rows, columns), count = size, beziers.shape[0]
    beziers = beziers.detach().to(torch.promote_types(input.dtype, torch.float32))
    points = (beziers[:, 1:] * spatial_scale).view(count, 1, 1, 8, 2)
    v, u = (torch.arange(n, device=input.device).to(points.dtype)[:, None] / n for n in size)
    bernstein = (1 - u) ** 3, 3 * u * (1 - u) ** 2, 3 * u**2 * (1 - u), u**3
    top, bottom = (
        sum(x * points[..., i, :] for i, x in zip(order, bernstein))
        for order in (range(4), range(7, 3, -1))
    )
    centres = (1 - v[..., None]) * top + v[..., None] * bottom + (0 if aligned else 0.5)
    spans = torch.maximum(
        *((points[..., a, :] - points[..., b, :]).abs() for a, b in ((0, 3), (7, 4)))
    )
    # The sides are kept above zero, so that even a flat bin has a sample.
    sides = [spans[..., i : i + 1].clamp(min=1e-20 if aligned else 1) for i in range(2)]
    sides = [x / torch.full_like(x, n) for x, n in zip(sides, (columns, rows))]
    # Each bin becomes an unrotated box of its own, which is pooled to a single value.
    parts = beziers[:, None, None, :1], centres, *sides, torch.zeros_like(sides[0])
    bins = torch.cat([x.expand(count, rows, columns, -1) for x in parts], 3).flatten(0, 2)
    pooled = roi_align_rotated(input, bins, 1, 1.0, sampling_ratio)
    pooled = pooled.view(count, rows, columns, input.shape[1])
    return pooled.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)


class BezierAlignFunction:
    """mmcv's class form of `bezier_align`.

    `apply` is that function, and takes the same arguments. This class is not a
    `torch.autograd.Function` or a module, and is never instantiated.
    """

    apply = staticmethod(bezier_align)


class BezierAlign(nn.Module):
    """ABCNet's Bezier align, which straightens the region between two cubic Bezier curves.

    This is `bezier_align` as a layer, and that function says how the bins are placed.

    Args:
        output_size: the bins of a box, as an int or (ph, pw).
        spatial_scale: multiplies the boxes' coordinates to give the map's, such as 1 / 16 for a map
            of stride 16.
        sampling_ratio: the samples along each side of a bin. If it is 0 or negative, each side
            takes its length in pixels, rounded up.
        aligned: if true, pixel i covers the interval from i to i + 1, so its centre is at i + 0.5.
            If false, its centre is at i, and boxes are widened to at least one pixel.

    Shape:
        - Input: `input` (N, C, H, W), and `beziers` (K, 17): the image index, the top curve's four
            control points (x, y), and the bottom curve's four in reverse order.
        - Output: (K, C, ph, pw).

    State dict:
        None. The layer has no parameters or buffers.

    Example:
        >>> import torch
        >>> top, bottom = [0.0, 0, 1, 0, 2, 0, 3, 0], [3.0, 1, 2, 1, 1, 1, 0, 1]
        >>> ramp = torch.arange(4.0).expand(1, 1, 2, 4)
        >>> BezierAlign((1, 3), 1.0, 0, aligned=False)(ramp, torch.tensor([[0, *top, *bottom]]))
        tensor([[[[0., 1., 2.]]]])
    """

    def __init__(
        self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        self.output_size, self.aligned = per_axis(output_size), aligned
        self.spatial_scale, self.sampling_ratio = float(spatial_scale), int(sampling_ratio)

    def forward(self, input: Tensor, beziers: Tensor) -> Tensor:
        return bezier_align(
            input, beziers, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return describe(self, "output_size", "spatial_scale", "sampling_ratio", "aligned")
