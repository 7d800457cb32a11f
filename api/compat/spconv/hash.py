"""`spconv.pytorch.hash`: a map from integers to numbers, on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from cvops.registry.checks import check_tensor

__all__ = ["HashTable"]


class HashTable:
    """A map that is filled and read a tensor of keys at a time.

    It keeps its keys sorted, so it grows as needed and `items` gives them in rising order. The
    first value that is inserted for a key stays.

    Args:
        device: where the keys and the values are.
        key_dtype: int32 or int64.
        value_dtype: any dtype.
        max_size: accepted and ignored, since the table is never full.
    """

    def __init__(
        self,
        device: torch.device,
        key_dtype: torch.dtype,
        value_dtype: torch.dtype,
        max_size: int = -1,
    ) -> None:
        if key_dtype not in (torch.int32, torch.int64):
            raise ValueError(f"HashTable: key_dtype is {key_dtype}; expected int32 or int64")
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = torch.empty(0, dtype=value_dtype, device=device)

    def _check(self, keys: Tensor, values: Tensor | None) -> None:
        (count,) = check_tensor("HashTable: keys", keys, (self.key_dtype,), "N", None)
        if values is not None:
            check_tensor("HashTable: values", values, (self.value_dtype,), "N", count)

    def _find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the place of each key, and whether it is absent."""
        first, last = (
            torch.searchsorted(self._keys, keys.contiguous(), right=x) for x in (False, True)
        )
        return first, first == last

    def _count(self) -> Tensor:
        return torch.tensor([len(self._keys)], device=self._keys.device)

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """Adds the keys that it lacks, with their values or else with 0."""
        self._check(keys, values)
        values = self._values.new_zeros(len(keys)) if values is None else values.detach()
        keys, order = torch.sort(torch.cat([self._keys, keys]), stable=True)
        is_first = torch.ones_like(keys, dtype=torch.bool)
        is_first[1:] = keys[1:] != keys[:-1]
        self._keys = keys[is_first]
        self._values = torch.cat([self._values, values])[order[is_first]]

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each key's value, and whether it is absent.

        The values are written into `values` if that is given. An absent key leaves its entry
        there as it was, and otherwise gets 0.
        """
        self._check(keys, values)
        places, is_absent = self._find(keys)
        found = torch.cat([self._values, self._values.new_zeros(1)])[places]
        if values is None:
            return found.masked_fill(is_absent, 0), is_absent
        return values.copy_(torch.where(is_absent, values, found)), is_absent

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Replaces the values of the keys that it has, and returns a uint8 1 for each other key."""
        self._check(keys, values)
        places, is_absent = self._find(keys)
        self._values[places[~is_absent]] = values.detach()[~is_absent]
        return is_absent.byte()

    def assign_arange_(self) -> Tensor:
        """Numbers the keys from 0 as their values, and returns how many there are, (1,)."""
        positions = torch.arange(len(self._keys), device=self._keys.device)
        self._values = positions.to(self.value_dtype)
        return self._count()

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """Returns all the keys, their values, and how many there are, (1,)."""
        return self._keys.clone(), self._values.clone(), self._count()
