"""Loads checkpoints from before mmcv 1.0, which name a Pack layer's offset convolution otherwise.

A Pack is a deformable convolution that predicts its own offsets. For a Pack called `NAME`, old
checkpoints have `NAME_offset.weight` where new ones have `NAME.conv_offset.weight`.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from torch import nn

from cvops.registry.torch_internals import stored_versions

StateDict = TypeVar("StateDict", bound=MutableMapping[str, Any])


class ReadsOldKeys(nn.Module):
    _version = 2

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        claim_old_keys(state_dict, prefix, local_metadata, unexpected_keys, error_msgs)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def claim_old_keys(
    state_dict: MutableMapping[str, Any],
    prefix: str,
    local_metadata: Mapping[str, Any],
    unexpected_keys: list[str],
    error_msgs: list[str],
) -> None:
    """Moves the old entries of the Pack that is being loaded to their new keys.

    mmcv 1's loader shows a layer every key. The loaders of torch and mmengine show it only the keys
    under its own prefix, which excludes the old ones. But they load the parent first, and it lists
    the old keys in `unexpected_keys`, unless it really has a submodule called `NAME_offset`.
    """
    for old, new in _renamings(state_dict, prefix[:-1], local_metadata):
        if old in state_dict:
            state_dict[new] = state_dict.pop(old)
        elif old in unexpected_keys:
            value = _value_held_by_loader(old, unexpected_keys)
            if value is None:
                # Even a load that is not strict must fail, or the offsets would stay at zero.
                error_msgs.append(
                    f'"{old}" is the old name of "{new}", and this loader hides it from the layer. '
                    "Load cvops.convert_old_dcn_keys(model, state_dict) instead."
                )
                continue
            state_dict[new] = value
        if old in unexpected_keys:
            unexpected_keys.remove(old)


def _renamings(
    state_dict: Mapping[str, Any], pack: str, metadata: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yields (old key, new key) for each entry that a Pack lacks in a possibly old checkpoint."""
    if (metadata.get("version") or 0) < ReadsOldKeys._version:
        for name in "weight", "bias":
            old, new = f"{pack}_offset.{name}", f"{pack}.conv_offset.{name}".lstrip(".")
            if new not in state_dict:
                yield old, new


def _value_held_by_loader(key: str, unexpected_keys: list[str]) -> Any:
    """Reads an entry of the checkpoint from the loader's stack frames. Returns None if in doubt.

    A module has no reference to its parent, and torch offers it no other way to the parent's
    entries than a hook on every module of the process. The loader's frames are those that hold this
    very list of unexpected keys, so the search depends on no variable's name, and does not stray
    to another checkpoint that the program has open.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        variables = list(frame.f_locals.values())
        if any(each is unexpected_keys for each in variables):
            found = [each[key] for each in variables if isinstance(each, dict) and key in each]
            if found:
                return found[0] if all(each is found[0] for each in found) else None
    return None


def _move_old_keys_of_children(*_: Any) -> None:
    """Stored pickles name this function, as a load hook of each Pack's parent.

    It has nothing to do, since the Packs in them claim their own keys.
    """


def convert_old_dcn_keys(model: nn.Module, state_dict: StateDict) -> StateDict:
    """Renames the deformable convolutions' keys in a checkpoint from before mmcv 1.0.

    For a `DeformConv2dPack` or `ModulatedDeformConv2dPack` named `a.conv2`, the key
    `a.conv2_offset.weight` becomes `a.conv2.conv_offset.weight`, and likewise the bias. A key is
    renamed only if the new one is missing and the checkpoint's version for that layer is below 2.

    Args:
        model: the model that will load the checkpoint.
        state_dict: the checkpoint, which is not changed.

    Returns:
        A copy of `state_dict` with the new keys. It shares its tensors with the original.

    Example:
        >>> import torch
        >>> from cvops import DeformConv2dPack
        >>> model = nn.ModuleDict({"conv2": DeformConv2dPack(1, 1, 1)})
        >>> list(convert_old_dcn_keys(model, {"conv2_offset.bias": torch.zeros(2)}))
        ['conv2.conv_offset.bias']
    """
    converted, versions = copy.copy(state_dict), stored_versions(state_dict)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ReadsOldKeys):
            for old, new in _renamings(converted, name, versions.get(name, {})):
                if old in converted:
                    converted[new] = converted.pop(old)
    return converted
