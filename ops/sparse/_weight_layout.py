"""Refusing a weight of the other layout where its shape cannot tell.

mmcv's layout is (*kernel_size, I, O), and spconv's is (O, *kernel_size, I). The two shapes differ
unless all their sides are equal, as in `SubMConv3d(3, 3, 3)`. Such a layer notes its layout in the
state dict's metadata, beside the version that torch keeps there. The keys stay the same.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from cvops.registry.torch_internals import before_loading, stored_versions

_NOTE = "weight_layout"


class NotesWeightLayout(nn.Module):
    """A convolution with this base calls `_watch_layout` once it has its weight."""

    _weight_layout = "mmcv"
    _notes_layout = False

    def _watch_layout(self) -> None:
        sides = set(self.get_parameter("weight").shape)
        if len(sides) == 1 and sides != {1}:
            self._notes_layout = True
            before_loading(self, _check_layout)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self._notes_layout and not args:
            name = kwargs.get("prefix", "")[:-1]
            stored_versions(state).get(name, {})[_NOTE] = self._weight_layout
        return state


def _check_layout(
    layer: NotesWeightLayout,
    state_dict: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing_keys: list[str],
    unexpected_keys: list[str],
    errors: list[str],
) -> None:
    saved, own = metadata.get(_NOTE, layer._weight_layout), layer._weight_layout
    if saved != own and f"{prefix}weight" in state_dict:
        errors.append(
            f"{prefix}weight was saved in {saved}'s layout, and this layer has {own}'s. Convert "
            "the checkpoint with cvops.compat.spconv.convert_state_dict."
        )
