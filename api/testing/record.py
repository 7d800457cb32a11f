"""Each op has a record of its inputs, which the generic tests and `cvops check` consume."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from cvops.backends.triton import IS_INTERPRETED
from cvops.registry import operators
from cvops.registry.families import import_families


@dataclass(frozen=True)
class Sample:
    """An op's arguments, in the order of its schema, on the CPU and in float64."""

    name: str
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Invalid(Sample):
    """Arguments that must raise a `ValueError` whose message matches a pattern."""

    message: str


@dataclass(frozen=True)
class Beyond(Sample):
    """Arguments just past a limit of a native backend, which may decline them."""


@dataclass(frozen=True)
class LayerRecord:
    """A small instance of a public `nn.Module`, and `inputs(count)` for so many images or boxes.

    `is_one_fx_node` says that torch.fx records a function of cvops whole, and not the ops within.
    `features` is the place of an input that gets its gradient through an op, if there is one.
    """

    kind: type[torch.nn.Module]
    arguments: tuple[Any, ...]
    inputs: Callable[[int], tuple[Any, ...]]
    is_one_fx_node: bool = False
    features: int | None = 0


@dataclass(frozen=True)
class OpRecord:
    """What the generic tests need to know of an op.

    Args:
        op: its name in `torch.ops.cvops`.
        function: the public function, which takes a sample's arguments.
        samples: cover every path of every kernel. Each is compared with the Python backend.
        smooth: two or more tiny samples, away from kinks, for finite differences and compilation.
            They differ in sizes alone.
        empty: samples with an axis of length 0.
        invalid: bad shapes, dtypes and options.
        bad_values: bad contents, such as an index out of range.
        features: the arguments that take the dtype under test. Other floats are geometry.
        draw: makes a sample's arguments of any valid sizes and options, wild coordinates included.
        batched: the arguments whose first axis counts independent items, as the result's does.
        uses_tensor_cores: whether on a GPU it rounds 16-bit operands before multiplying matrices.
        sized_by_values: whether the result's size depends on the data; by default as declared.
        extreme: each axis in turn long, lopsided shapes, and each limit. They may be made lazily.
        has_onnx_form: false if standard ONNX operators cannot express it.
    """

    op: str
    function: Callable[..., Any]
    samples: Callable[[], Sequence[Sample]]
    smooth: Callable[[], Sequence[Sample]]
    empty: Callable[[], Sequence[Sample]]
    invalid: Callable[[], Sequence[Invalid]]
    features: Sequence[str]
    bad_values: Callable[[], Sequence[Invalid]] = tuple
    draw: Callable[[Random], tuple[Any, ...]] | None = None
    batched: Sequence[str] = ()
    uses_tensor_cores: bool = False
    sized_by_values: bool = False
    extreme: Callable[[], Iterable[Sample]] = tuple
    has_onnx_form: bool = True

    def __post_init__(self) -> None:
        if self.op in operators() and operators()[self.op].sized_by_values:
            object.__setattr__(self, "sized_by_values", True)

    @property
    def differentiable(self) -> list[int]:
        """The positions of the arguments that have gradients."""
        return operators()[self.op].differentiable

    def differentiable_in(self, args: Sequence[Any]) -> list[int]:
        """Returns the positions of the differentiable arguments that are not None."""
        return [i for i in self.differentiable if args[i] is not None]

    def slack(self, args: Sequence[Any]) -> float:
        """Error beyond `tolerance`, relative to the largest element: one rounding of operands."""
        is_on_a_gpu = args[0].is_cuda or args[0].is_xpu or IS_INTERPRETED
        if self.uses_tensor_cores and is_on_a_gpu and args[0].element_size() == 2:
            return torch.finfo(args[0].dtype).eps / 2
        return 0

    def arguments(
        self,
        sample: Sample,
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        geometry_dtype: torch.dtype | None = None,
    ) -> list[Any]:
        """Fresh copies of a sample's arguments. Geometry has `dtype` unless it is given its own."""

        def convert(name: str, arg: Any) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            if arg.dtype == torch.float64:
                arg = arg.to(dtype if name in self.features else geometry_dtype or dtype)
            return arg.to(device, copy=True)

        return list(map(convert, operators()[self.op].argument_names, sample.args))


def op_records() -> dict[str, OpRecord]:
    """The record of every built-in op, by the op's name."""
    return {item.op: item for item in _every(OpRecord)}


def layer_records() -> list[LayerRecord]:
    return _every(LayerRecord)


def _every(kind: type) -> list[Any]:
    """Returns the records that the modules define, whether alone or in a list."""
    modules = import_families("cvops.testing.records")
    values = [value for module in modules for value in vars(module).values()]
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, kind)]
