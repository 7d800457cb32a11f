"""What an op says about itself, and the checks that follow from it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, strided

from cvops.registry.arguments import by_name
from cvops.registry.schema import Argument, parse_arguments, parse_results
from cvops.registry.tensors import Outline

CHECK_VALUES_EVERYWHERE = os.environ.get("CVOPS_CHECK", "0") not in ("", "0")

# By schema type, the Python types that the dispatcher would hand on as they are.
_EXACT_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (Tensor, torch.nn.Parameter),
    "int": (int,),
    "float": (float, int),
    "bool": (bool,),
    "str": (str,),
    "List[int]": (tuple, list),
    "List[float]": (tuple, list),
}


@dataclass(eq=False)
class Declaration:
    """The arguments of `Operator`. Those that name tensors are turned into positions."""

    name: str
    arguments: str
    returns: str
    differentiable_names: Sequence[str]
    feature_map_names: Sequence[str]
    autocast_names: Sequence[str]
    check: Callable[..., object]
    check_values: Callable[..., object] | None
    output: Callable[..., Any]
    saves: Sequence[str] | Callable[..., Sequence[Any]] | None
    multiply_adds: Callable[..., int] | None
    sized_by_values: bool

    def __post_init__(self) -> None:
        try:
            if not self.name.isidentifier():
                raise ValueError("its name must be an identifier")
            self._read_arguments(parse_arguments(self.arguments))
            self._read_results(parse_results(self.returns))
            self._bind_functions()
        except ValueError as error:
            raise ValueError(f"{self.name} cannot be declared: {error}") from None
        # The places in `for_backward` that may hold a tensor.
        self.saveable = self.tensors + [len(self.names) + i for i in range(len(self.saved_results))]
        self._exact_signatures: set[tuple[type, ...]] = set()

    def _read_arguments(self, arguments: Sequence[Argument]) -> None:
        self.names = [each.name for each in arguments]
        self._kinds = kinds = [each.kind for each in arguments]
        if kinds[:1] != ["Tensor"]:
            raise ValueError("its first argument must be a Tensor")
        for argument, kind in zip(arguments, kinds):
            if "Tensor" in kind and kind not in ("Tensor", "Optional[Tensor]"):
                raise ValueError(f"{argument.name} is {kind}; expected tensors one by one")
            if not argument.is_plain:
                raise ValueError(
                    f"{argument.name} must be positional, unchanged and without default"
                )
            if argument.name in ("backend", "needs", "grad"):
                raise ValueError(f"the name {argument.name} is the registry's")
        self.tensors = [i for i, kind in enumerate(kinds) if "Tensor" in kind]
        self._lists = [
            (i, _EXACT_TYPES["int" if "int" in kind else "float"])
            for i, kind in enumerate(kinds)
            if "List" in kind
        ]
        self.differentiable = self._tensors_named(self.differentiable_names, "differentiable")
        self.feature_maps = self._tensors_named(self.feature_map_names, "feature_maps")
        self.lowered = self._tensors_named(self.autocast_names, "autocast")
        if not set(self.feature_maps) <= set(self.differentiable):
            raise ValueError("feature_maps must be among differentiable")

    def _read_results(self, results: Sequence[Argument]) -> None:
        if not results or any(x.kind != "Tensor" or not x.is_plain for x in results):
            raise ValueError(f"returns is {self.returns!r}; expected one or more new tensors")
        if self.sized_by_values and self.differentiable:
            raise ValueError(
                "a result that is sized_by_values can have no gradient; declare one op that finds "
                "indices, and one that moves values by them"
            )
        if self.saves is not None and not self.differentiable:
            raise ValueError("saves is for a backward pass, and it has none")
        self.result_names = [each.name for each in results]
        self.saved_results: list[int] = []
        self._outlined: list[int] = []
        if self.saves is None or callable(self.saves):
            return
        self.saved_results = [i for i, name in enumerate(self.result_names) if name in self.saves]
        arguments = [name for name in self.saves if name not in self.result_names]
        saved = self._tensors_named(arguments, "saves")
        self._outlined = [i for i in self.tensors if i not in saved]
        if self.saved_results and self._outlined:
            raise ValueError(
                "beside a result, saves must name every tensor, from which second derivatives "
                "compute it again"
            )

    def _bind_functions(self) -> None:
        for role in "check", "check_values", "output", "multiply_adds":
            setattr(self, role, by_name(getattr(self, role), self.names, role))
        if callable(self.saves):
            self.saves = by_name(self.saves, ["needs", "result", *self.names], "saves")
        count = len(self.result_names)
        grads = ["grad"] if count == 1 else [f"grad{i}" for i in range(count)]
        saved = [self.result_names[i] for i in self.saved_results]
        # What a backward kernel is called with.
        self.backward_names = [*grads, *self.names, *saved, "needs"]

    def _tensors_named(self, names: Sequence[str], role: str) -> list[int]:
        places = {self.names[i]: i for i in self.tensors}
        for name in names:
            if name not in places:
                raise ValueError(f"{role} names {name!r}; expected one of {', '.join(places)}")
        return [places[name] for name in names]

    # ---- Questions about a call

    def has_exact_types(self, args: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would have nothing to convert or refuse."""
        types = tuple(map(type, args))
        if types not in self._exact_signatures:
            if len(types) != len(self._kinds) or not all(map(_is_exact, types, self._kinds)):
                return False
            self._exact_signatures.add(types)  # The schema bounds the size of this set.
        for i, item_types in self._lists:
            for item in args[i] or ():
                if type(item) not in item_types:
                    return False
        return True

    def for_backward(self, needs: list[bool], result: Any, args: tuple[Any, ...]) -> list[Any]:
        """Returns what the backward pass needs: the arguments, and then the saved results.

        A tensor whose values are not read is replaced by its `Outline`.
        """
        if callable(self.saves):
            return list(self.saves(needs, result, *args))
        kept = list(args)
        for i in self._outlined:
            kept[i] = None if args[i] is None else Outline(args[i])
        for i in self.saved_results:
            kept.append(result[i] if isinstance(result, tuple) else result)
        return kept

    # ---- Checks, which put the op's name on every message

    def validate(self, args: Sequence[Any]) -> tuple[torch.device, bool]:
        """Returns the tensors' device, and whether any of them requires a gradient."""
        try:
            device, requires_grad = None, False
            for i in self.tensors:
                tensor = args[i]
                if tensor is None:
                    if self._kinds[i] == "Tensor":
                        raise ValueError(f"{self.names[i]} is None; expected a tensor")
                    continue
                if tensor.layout is not strided:
                    raise ValueError(f"{self.names[i]} is {tensor.layout}; expected a dense tensor")
                if device is None:
                    device = tensor.device
                elif tensor.device != device:
                    raise ValueError(
                        f"{self.names[i]} is on {tensor.device}; "
                        f"expected {device}, the device of {self.names[0]}"
                    )
                requires_grad = requires_grad or tensor.requires_grad
            self.check(*args)
        except ValueError as error:
            error.args = (f"{self.name}: {error}",)
            raise
        return device, requires_grad  # type: ignore[return-value]

    def validate_values(
        self, args: Sequence[Any], everywhere: bool = CHECK_VALUES_EVERYWHERE
    ) -> None:
        if self.check_values and (everywhere or args[0].is_cpu):
            try:
                self.check_values(*args)
            except ValueError as error:
                error.args = (f"{self.name}: {error}",)
                raise

    def validate_backward(
        self, grads: Sequence[Any], args: Sequence[Any], saved: Sequence[Tensor], needs: list[bool]
    ) -> None:
        """Checks the rest of a backward call, whose `args` have already passed `validate`."""
        first = args[0]
        # The shape rule allocates its results. On the meta device that is slower, but takes no
        # memory, and deterministic mode has nothing to fill.
        is_large = any(x is not None and x.is_cuda and _is_large(x) for x in grads)
        if is_large or torch.are_deterministic_algorithms_enabled():
            first = first.new_empty(first.shape, device="meta")
        results = as_tuple(self.output(first, *args[1:]))
        pairs = [("grad", x, like) for x, like in zip(grads, results) if like.is_floating_point()]
        pairs += [(self.result_names[i], x, results[i]) for i, x in zip(self.saved_results, saved)]
        for name, x, like in pairs:
            got = None if x is None else (tuple(x.shape), x.dtype, x.device, x.layout)
            expected = tuple(like.shape), like.dtype, args[0].device, like.layout
            if got != expected:
                raise ValueError(
                    f"{self.name}: {name} is {got}; expected {expected}, as the result"
                )
        if len(needs) != len(self.differentiable):
            raise ValueError(
                f"{self.name}: needs has {len(needs)} flags; expected {len(self.differentiable)}"
            )
        for i, need in zip(self.differentiable, needs):
            if need and args[i] is None:
                raise ValueError(
                    f"{self.name}: {self.names[i]} is None; expected a tensor, "
                    "as needs asks for its gradient"
                )


# Every declared op by name.
declarations: dict[str, Declaration] = {}


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def _is_exact(given: type, kind: str) -> bool:
    if kind.startswith("Optional["):
        return given is type(None) or _is_exact(given, kind[len("Optional[") : -1])
    return given in _EXACT_TYPES.get(kind, ())


def _is_large(tensor: Tensor) -> bool:
    return isinstance(count := tensor.numel(), int) and count > 2**24
