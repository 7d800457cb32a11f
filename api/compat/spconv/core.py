"""spconv's sparse tensor, and the types of its options."""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NoReturn

from torch import Tensor

from cvops.compat.spconv import _fx
from cvops.ops.core._arguments import Size
from cvops.ops.sparse import sparse_structure
from cvops.ops.sparse._layers import per_axis
from cvops.ops.sparse._pairs import Sites
from cvops.ops.sparse.sparse_structure import Sparse, scatter_nd, successor

__all__ = ["ConvAlgo", "SparseConvTensor", "expand_nd", "scatter_nd"]

NO_INT8 = (
    "cvops' spconv has no int8: it takes float64, float32, float16 and bfloat16. Dequantize the "
    "model and its features, or use spconv itself"
)


class ConvAlgo(enum.Enum):
    """spconv's names for its algorithms. A layer accepts any of them, and computes the same.

    Attributes:
        Native: spconv's gather, GEMM and scatter.
        MaskImplicitGemm: spconv's implicit GEMM.
        MaskSplitImplicitGemm: a variant of that.

    Example:
        >>> from cvops.compat import spconv
        >>> spconv.SubMConv3d(4, 8, 3, algo=spconv.ConvAlgo.Native).algo
        <ConvAlgo.Native: 0>
    """

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class Activation:
    """`cumm.tensorview.gemm.Activation`, which names the activation that a convolution applies.

    It is no `enum.Enum`, because a pickle of cumm's creates the object first and sets its value
    afterwards.
    """

    None_: ClassVar[Activation]
    ReLU: ClassVar[Activation]
    Sigmoid: ClassVar[Activation]
    LeakyReLU: ClassVar[Activation]
    _NAMES = "None_", "ReLU", "Sigmoid", "LeakyReLU"

    def __init__(self, value: int) -> None:
        self.value, self.name = value, self._NAMES[value]

    def __setstate__(self, value: int) -> None:
        Activation.__init__(self, value)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Activation, (self.value,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and other.value == self.value

    def __hash__(self) -> int:
        return self.value

    def __repr__(self) -> str:
        return f"Activation.{self.name}"


Activation.None_, Activation.ReLU, Activation.Sigmoid, Activation.LeakyReLU = map(
    Activation, range(4)
)


def _refuse_timing(option: str) -> NoReturn:
    raise NotImplementedError(
        f"{option} is True, but cvops' spconv records no times. Use torch.profiler, which lists "
        "each of cvops' ops"
    )


class CUDAKernelTimer:
    """spconv's timer as it is when switched off. Layers copied from spconv's enter its contexts."""

    enable = False

    def __init__(self, enable: bool = True) -> None:
        if enable:
            _refuse_timing("CUDAKernelTimer: enable")

    def namespace(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def record(self, name: str, stream: int = 0) -> AbstractContextManager[None]:
        return nullcontext()

    def get_all_pair_time(self) -> dict[str, float]:
        return {}


def expand_nd(ndim: int, val: Size) -> list[int]:
    """Returns one int for each axis, given one number or `ndim` of them."""
    return per_axis("val", val, ndim)


# These attributes of spconv's tensor change no result. They are kept in one dictionary, which is
# replaced and never edited, so that passing them all on to a layer's result costs one assignment.
_SETTINGS: dict[str, Any] = {
    "benchmark": False,
    "benchmark_record": {},
    "thrust_allocator": None,
    "_timer": CUDAKernelTimer(False),
    "force_algo": None,
    "int8_scale": None,
}


# The next two classes are no properties, because the compiler of torch 2.11 skips a property's
# setter in silence.


class _Setting:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        return self if x is None else x._settings[self.name]

    def __set__(self, x: Any, value: Any) -> None:
        if value is not x._settings[self.name]:
            x._settings = {**x._settings, self.name: value}


class _Features:
    """spconv keeps the features as `_features`, and TRELLIS assigns to that."""

    def __get__(self, x: Any, owner: type | None = None) -> Any:
        return self if x is None else x.features

    def __set__(self, x: Any, features: Tensor) -> None:
        x.features = features


class SparseConvTensor(sparse_structure.SparseConvTensor, metaclass=_fx.Recorded):
    """`cvops.SparseConvTensor` with spconv's further arguments and methods.

    Args:
        features: (N, C), one row for each active site.
        indices: (N, 1 + n) int32 or int64: each row's batch index, and then its n coordinates.
        spatial_shape: the n sides of the grid.
        batch_size: the number of scenes in the batch.
        grid: scratch memory, which is passed on and never used.
        voxel_num: passed on to the layers' results, and otherwise unused.
        indice_dict: the rulebooks of earlier layers, by `indice_key`. Pass another tensor's to keep
            them when you build a tensor by hand.
        benchmark: must be false. Time the layers with `torch.profiler`.
        permanent_thrust_allocator: accepted and ignored, since torch's allocator keeps scratch
            memory anyway.
        enable_timer: must be false, as `benchmark` must.
        force_algo: passed on to the layers' results, and otherwise unused.

    State dict:
        It is not a module, and has none.

    Example:
        >>> import torch
        >>> from cvops.compat import spconv
        >>> x = spconv.SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 2, 3]]), (8, 8), 1)
        >>> y = spconv.SubMConv2d(4, 6, 3, indice_key="fine")(x)
        >>> stored = y.indice_dict
        >>> z = spconv.SparseConvTensor(-y.features, y.indices, (8, 8), 1, indice_dict=stored)
        >>> list(z.indice_dict), z.dense().shape
        (['fine'], torch.Size([1, 6, 8, 8]))
    """

    _inherited = "voxel_num", "_settings"
    voxel_num: Tensor | None = None
    _settings = _SETTINGS

    _features = _Features()
    benchmark = _Setting()
    benchmark_record = _Setting()
    thrust_allocator = _Setting()
    _timer = _Setting()
    force_algo = _Setting()
    int8_scale = _Setting()

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Any = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: ConvAlgo | None = None,
    ) -> None:
        if benchmark or enable_timer:
            _refuse_timing(f"SparseConvTensor: {'benchmark' if benchmark else 'enable_timer'}")
        self.features, self.indices = features, indices
        self.spatial_shape = [int(side) for side in spatial_shape]
        self.batch_size, self.grid, self.voxel_num = batch_size, grid, voxel_num
        self.indice_dict = {} if indice_dict is None else indice_dict
        self._settings = {**_SETTINGS, "benchmark_record": {}, "force_algo": force_algo}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of spconv's own has attributes that are descriptors here."""
        for name, value in state.items():
            setattr(self, name, value)

    @property
    def is_quantized(self) -> bool:
        """Whether the features are quantized, in which case the layers refuse them."""
        return self.features.is_quantized

    @classmethod
    def from_dense(cls: type[Sparse], x: Tensor) -> Sparse:
        """Makes a sparse tensor of the cells of `(B, *spatial_shape, C)` that are not all zeros."""
        if _fx.is_traced(x):
            return _fx.record_call(cls.from_dense, x)
        return super().from_dense(x)

    def q_scale(self) -> float:
        return self.features.q_scale()

    def dequantize(self: Sparse) -> Sparse:
        """Returns a tensor whose features are floats."""
        return successor(self, self.features.dequantize())

    def shadow_copy(self: Sparse) -> Sparse:
        """Returns a tensor that shares all its attributes' values with this one."""
        return successor(self, self.features)

    def minus(self: Sparse) -> Sparse:
        """Returns a tensor with the features negated."""
        return successor(self, -self.features)

    def select_by_index(self: Sparse, valid_indices: Tensor) -> Sparse:
        """Returns the rows that a mask or a tensor of row numbers picks, with no rulebooks."""
        sites = Sites.of(self.indices[valid_indices], self.batch_size, self.spatial_shape)
        result = successor(self, self.features[valid_indices], sites)
        result.indice_dict = {}
        return result


sparse_structure.PLAIN_CONSTRUCTORS.add(SparseConvTensor.__init__)
