"""Boxes of 24 to 160 pixels on the stride-4 level of a pyramid, for two 800 x 1344 images."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cvops import deform_roi_pool, ps_roi_align, ps_roi_pool, roi_align, roi_align_rotated, roi_pool
from cvops.ops.roi.deform_psroi_pool import deform_psroi_pool
from cvops.ops.roi.roi_pool import roi_pool_rounded
from cvops.tools.workloads import Function, Workload
from cvops.tools.workloads.core import _onnxruntime

_SCALE = 0.25


def _map(channels: int = 256, layout: torch.memory_format = torch.contiguous_format) -> Tensor:
    return torch.randn(2, channels, 200, 336).contiguous(memory_format=layout).requires_grad_()


def _centred_boxes(count: int, spanning: bool) -> Tensor:
    sides = torch.empty(count, 2).uniform_(math.log(24), math.log(160)).exp()
    if spanning:
        sides = torch.empty(count, 2).uniform_(0.8, 1) * torch.tensor([1344, 800])
    centres = sides / 2 + torch.rand(count, 2) * (torch.tensor([1344, 800]) - sides)
    return torch.cat([torch.arange(count)[:, None] * 2 // count, centres, sides], 1)


def _boxes(count: int, spanning: bool = False) -> Tensor:
    image, centres, sides = _centred_boxes(count, spanning).split([1, 2, 2], 1)
    return torch.cat([image, centres - sides / 2, centres + sides / 2], 1)


def _align(count: int, side: int = 7, spanning: bool = False, **options: Any) -> tuple[Any, ...]:
    return _map(**options), _boxes(count, spanning), (side, side), _SCALE


def _rotated(count: int, channels: int = 256, spanning: bool = False) -> tuple[Any, ...]:
    angles = (torch.rand(count, 1) - 0.5) * math.pi
    return (
        _map(channels),
        torch.cat([_centred_boxes(count, spanning), angles], 1),
        (7, 7),
        _SCALE,
        2,
    )


def _deformable(count: int, channels: int = 256, spanning: bool = False) -> tuple[Any, ...]:
    offset = torch.randn(count, 2, 7, 7, requires_grad=True)
    return _map(channels), _boxes(count, spanning), offset, (7, 7), _SCALE, 2, 0.1


def _position_sensitive(count: int) -> tuple[Any, ...]:
    """As in Light-Head R-CNN: 10 channels for each of 7 x 7 regions."""
    offset = torch.randn(count, 2, 7, 7, requires_grad=True)
    return _map(490), _boxes(count), offset, _SCALE, 7, 10, 7, 7, 4, 0.1


def _per_bin(count: int) -> tuple[Any, ...]:
    """Gives each of 7 x 7 bins 10 channels of its own, as Light-Head R-CNN does."""
    return _align(count, channels=490)


def _torchvision(name: str, **options: Any) -> Function:
    import torchvision.ops

    return _with_boxes_in_the_maps_dtype(partial(getattr(torchvision.ops, name), **options))


def _mmcv(name: str) -> Function:
    import mmcv.ops

    return _with_boxes_in_the_maps_dtype(getattr(mmcv.ops, name))


def _with_boxes_in_the_maps_dtype(function: Function) -> Function:
    return lambda input, rois, *rest: function(input, rois.to(input.dtype), *rest)


def _onnx_align(side: int) -> Function:
    run = _onnxruntime.operator(
        "RoiAlign", output_height=side, output_width=side, spatial_scale=_SCALE
    )
    return lambda input, rois, *_: run(input, rois[:, 1:].contiguous(), rois[:, 0].long())


def _align_peers(side: int = 7) -> dict[str, Callable[[], Function]]:
    return {
        "torchvision": partial(_torchvision, "roi_align", aligned=True),
        "onnxruntime": partial(_onnx_align, side),
        "mmcv": partial(_mmcv, "roi_align"),
    }


def _multiply_adds(function: Function, input: Tensor, rois: Tensor, *_: Any) -> float:
    """Counts one for each pixel of a box, or for each bilinear corner if sampling is fixed."""
    reads: float = len(rois) * 49 * 16
    if function in (roi_align, roi_pool, roi_pool_rounded):
        reads = float(((rois[:, 3:] - rois[:, 1:3]) * _SCALE + 1).prod(1).sum())
    return reads * input.shape[1]


def _with_boxes(change: Callable[[Tensor], object], arguments: Callable[..., Any]) -> Any:
    input, rois, *options = arguments(1024)
    change(rois)
    return input, rois, *options


# Such boxes are common in a batch that is padded to a fixed size.
_DEGENERATE: dict[str, Callable[[Tensor], object]] = {
    "padded": lambda rois: rois[::2].zero_(),
    "duplicated": lambda rois: rois[::2].copy_(rois[1]),
    "outsized": lambda rois: rois[0, 3:5].fill_(1e5),
}


def _degenerate(
    name: str, function: Function, arguments: Callable[..., tuple[Any, ...]]
) -> dict[str, Workload]:
    return {
        f"{name}_{suffix}": Workload(
            function, partial(_with_boxes, change, arguments), {}, near=name
        )
        for suffix, change in _DEGENERATE.items()
    }


def _neighbours(
    name: str, function: Function, arguments: Callable[..., tuple[Any, ...]]
) -> dict[str, Workload]:
    changes: dict[str, Any] = {f"{n}_channels": {"channels": n} for n in (3, 64, 490)}
    work = partial(_multiply_adds, function)
    changes["spanning"] = {"spanning": True}
    resized = {
        f"{name}_{suffix}": Workload(
            function, partial(arguments, 1024, **change), {}, near=name, work=work
        )
        for suffix, change in changes.items()
    }
    return resized | _degenerate(name, function, arguments)


def _many_and_few(
    name: str,
    function: Function,
    arguments: Callable[[int], tuple[Any, ...]],
    peers: Mapping[str, Callable[[], Function]],
) -> dict[str, Workload]:
    """A detector makes one call for each pyramid level, and some levels get only a few boxes."""
    return {
        name: Workload(
            function, partial(arguments, 1024), peers, work=partial(_multiply_adds, function)
        ),
        f"{name}_few": Workload(function, partial(arguments, 8), peers, quick=True),
    }


_POOL_PEERS = {"torchvision": partial(_torchvision, "roi_pool"), "mmcv": partial(_mmcv, "roi_pool")}

WORKLOADS = {
    **_many_and_few("roi_align_box", roi_align, _align, _align_peers()),
    "roi_align_mask": Workload(roi_align, partial(_align, 256, 14), _align_peers(14)),
    "roi_align_channels_last": Workload(
        roi_align, partial(_align, 1024, layout=torch.channels_last), _align_peers()
    ),
    **_many_and_few(
        "roi_rotated", roi_align_rotated, _rotated, {"mmcv": partial(_mmcv, "roi_align_rotated")}
    ),
    **_many_and_few("roi_pool", roi_pool, _align, _POOL_PEERS),
    **_many_and_few(
        "roi_pool_rounded", roi_pool_rounded, _align, {"torchvision": _POOL_PEERS["torchvision"]}
    ),
    **_many_and_few(
        "roi_deform", deform_roi_pool, _deformable, {"mmcv": partial(_mmcv, "deform_roi_pool")}
    ),
    **_many_and_few("roi_position_sensitive", deform_psroi_pool, _position_sensitive, {}),
    **_many_and_few(
        "ps_roi_align",
        ps_roi_align,
        _per_bin,
        {"torchvision": partial(_torchvision, "ps_roi_align")},
    ),
    **_many_and_few(
        "ps_roi_pool", ps_roi_pool, _per_bin, {"torchvision": partial(_torchvision, "ps_roi_pool")}
    ),
    **_degenerate("ps_roi_align", ps_roi_align, _per_bin),
    **_degenerate("ps_roi_pool", ps_roi_pool, _per_bin),
    **_neighbours("roi_align_box", roi_align, _align),
    **_neighbours("roi_rotated", roi_align_rotated, _rotated),
    **_neighbours("roi_pool", roi_pool, _align),
    **_neighbours("roi_deform", deform_roi_pool, _deformable),
}
