"""The masks in which SAM 2 fills holes: its decoder's, and those of a whole image."""

from __future__ import annotations

from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from cvops import connected_components
from cvops.tools.workloads import Function, Workload, neighbours


def _blobs(count: int, side: int) -> tuple[Tensor]:
    """A few large regions, with specks along their edges."""
    logits = torch.nn.functional.interpolate(torch.randn(count, 1, 6, 6), side, mode="bicubic")
    return (logits + 0.03 * torch.randn_like(logits) > 0,)


def _serpentine() -> tuple[Tensor]:
    """One component that is a single path, of half the pixels."""
    masks = torch.zeros(16, 1, 256, 256, dtype=torch.bool)
    masks[..., ::2] = masks[..., 0, 1::4] = masks[..., -1, 3::4] = True
    return (masks,)


def _scipy() -> Function:
    label = import_module("scipy.ndimage").label

    def on_the_host(masks: Tensor) -> tuple[Tensor, ...]:
        labels = [label(mask, np.ones((3, 3)))[0] for mask in masks[:, 0].cpu().numpy()]
        areas = [np.bincount(x.ravel()).astype(np.int32)[x] * (x > 0) for x in labels]
        return tuple(
            torch.from_numpy(np.stack(x))[:, None].to(masks.device) for x in (labels, areas)
        )

    return on_the_host


WORKLOADS = {
    "components_sam2": Workload(
        connected_components, partial(_blobs, 16, 256), {"scipy": _scipy}, True
    ),
    "components_images": Workload(
        connected_components, partial(_blobs, 8, 1024), {"scipy": _scipy}
    ),
}
WORKLOADS |= neighbours(
    WORKLOADS,
    "components_sam2",
    solid=lambda: (torch.ones(16, 1, 256, 256, dtype=torch.bool),),
    noise=lambda: (torch.rand(16, 1, 256, 256) < 0.4,),
    serpentine=_serpentine,
)
