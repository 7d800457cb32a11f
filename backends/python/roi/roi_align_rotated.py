from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from cvops.backends.python import backend
from cvops.backends.python.core._wide import rounded_cos_and_sin
from cvops.backends.python.roi import _roi


def forward(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    planes = _roi.Planes(input)
    index, centre_x, centre_y, width, height, angle = _roi.columns_of(rois, planes.dtype)
    centre_x, centre_y = (each * scale - 0.5 * aligned for each in (centre_x, centre_y))
    width, height = width * scale, height * scale
    image = _roi.image_of(index, planes.count)
    is_valid = _roi.usable(image, centre_x, centre_y, width, height) & angle.isfinite()
    cos, sin = rounded_cos_and_sin(-angle if clockwise else angle)

    # In the box's own frame (u, v), the whole map lies within `map_span / 2` of the map's centre.
    map_span = planes.height + planes.width + 2
    to_x, to_y = (planes.width - 1) / 2 - centre_x, (planes.height - 1) / 2 - centre_y

    def sample_axis(axis: int, extent: Tensor, middle: Tensor) -> _roi.Axis:
        extent = extent if aligned else extent.clamp(min=1)
        bins, map_start = output_size[axis - 1], middle - map_span / 2
        return _roi.lay_samples(
            axis, -extent / 2, extent, bins, sampling_ratio, is_valid, map_start, map_span
        )

    def pool(
        in_v: Tensor, in_u: Tensor, image: Tensor, v: Tensor, u: Tensor, *frame: Tensor
    ) -> Tensor:
        centre_x, centre_y, cos, sin = frame
        x, y = centre_x + (u * cos + v * sin), centre_y + (v * cos - u * sin)
        return planes.sum_samples(image, y, x, in_v & in_u & planes.covers(y, x))

    v, u = (
        sample_axis(1, height, to_x * sin + to_y * cos),
        sample_axis(2, width, to_x * cos - to_y * sin),
    )
    grid = v.exists, u.exists, image, v.positions, u.positions
    numbers = planes.numbers_per_sample(is_summed=True)
    sums = _roi.by_size(pool, numbers, *grid, centre_x, centre_y, cos, sin)
    return _roi.as_result(sums / (v.samples * u.samples).clamp(min=1)[..., 0], image, input.dtype)


backend.register("roi_align_rotated", forward)
