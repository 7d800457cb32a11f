"""Checkpoints from before mmcv 1.0, where a Pack's offset layer is beside it, as `NAME_offset`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, TypeVar

from torch import nn

from cvops.registry.torch_internals import before_loading

StateDict = TypeVar("StateDict", bound=MutableMapping[str, Any])

_packs: set[type] = set()


class ReadsOldKeys(nn.Module):
    _version = 2

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        read_old_keys_for(cls)
        return super().__new__(cls)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        _move_old_keys(state_dict, prefix[:-1], metadata)  # for a loader that shows it every key
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def read_old_keys_for(pack: type) -> None:
    """Loaders show a layer only the keys under its own name, so its parent must move them."""
    if not _packs:
        nn.modules.module.register_module_module_registration_hook(_prepare_parent)
    _packs.add(pack)


def _prepare_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, tuple(_packs)):
        before_loading(parent, _move_old_keys_of_children)


def _move_old_keys_of_children(
    parent: nn.Module, state_dict: MutableMapping[str, Any], prefix: str, *_: Any
) -> None:
    versions = getattr(state_dict, "_metadata", {})  # which only the outermost module is shown
    for name, child in parent.named_children():
        if isinstance(child, tuple(_packs)) and not hasattr(parent, f"{name}_offset"):
            _move_old_keys(state_dict, prefix + name, versions.get(prefix + name, {}))


def _move_old_keys(
    state_dict: MutableMapping[str, Any], pack: str, metadata: Mapping[str, Any]
) -> None:
    if (metadata.get("version") or 0) < ReadsOldKeys._version:
        for name in "weight", "bias":
            old, new = f"{pack}_offset.{name}", f"{pack}.conv_offset.{name}".lstrip(".")
            if old in state_dict and new not in state_dict:
                state_dict[new] = state_dict.pop(old)


def convert_old_dcn_keys(model: nn.Module, state_dict: StateDict) -> StateDict:
    """Returns a copy of an old checkpoint with the keys that the model's Packs have now.

    For a Pack named `a.conv2`, `a.conv2_offset.weight` becomes `a.conv2.conv_offset.weight`, and
    likewise the bias. A key moves only if the new one is missing and the stored version is below 2.
    Tensors are shared with the original, which is not changed.

    Example:
        >>> import torch
        >>> from cvops import DeformConv2dPack
        >>> model = nn.ModuleDict({"conv2": DeformConv2dPack(1, 1, 1)})
        >>> list(convert_old_dcn_keys(model, {"conv2_offset.bias": torch.zeros(2)}))
        ['conv2.conv_offset.bias']
    """
    converted, versions = copy.copy(state_dict), getattr(state_dict, "_metadata", {})
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ReadsOldKeys):
            _move_old_keys(converted, name, versions.get(name, {}))
    return converted
