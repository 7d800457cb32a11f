"""`record_voxel_count`: a layer's largest number of output sites, by which spconv sizes exports."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from cvops.registry.torch_internals import before_loading

_BUFFER = "max_num_voxels_during_training"


class CountsVoxels(nn.Module):
    """A hook does the counting, so that the many layers which do not count pay nothing."""

    record_voxel_count = False
    _has_counting_hook = False

    def _count_voxels(self, record_voxel_count: bool, has_new_sites: bool) -> None:
        self.record_voxel_count = record_voxel_count
        if record_voxel_count and has_new_sites:
            self.register_buffer(_BUFFER, torch.zeros(1, dtype=torch.int32))
            self._add_counting_hook()

    def _add_counting_hook(self) -> None:
        self._has_counting_hook = True
        self.register_forward_hook(_raise_count)
        before_loading(self, _supply_count)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A pickle of spconv's own has the buffer and no hook.
        if hasattr(self, _BUFFER) and not self._has_counting_hook:
            self._add_counting_hook()

    def get_max_num_voxels(self) -> Tensor | None:
        """Returns the largest number of output sites so far, or None if it is not recorded."""
        return getattr(self, _BUFFER, None)


def _raise_count(layer: nn.Module, _: Any, result: Any) -> None:
    """spconv counts in evaluation too, despite the buffer's name."""
    getattr(layer, _BUFFER).clamp_(min=result.features.shape[0])


def _supply_count(layer: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a checkpoint load that was made without `record_voxel_count`, as spconv does."""
    state_dict.setdefault(prefix + _BUFFER, torch.zeros(1, dtype=torch.int32))
