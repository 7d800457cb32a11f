"""MinkowskiEngine's enumerations, and its description of a kernel."""

from __future__ import annotations

import math
from enum import Enum, IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cvops.ops.sparse._layers import per_axis
from cvops.registry.checks import AssertedValueError

__all__ = [
    "BroadcastMode",
    "ConvolutionMode",
    "CoordinateMapType",
    "GPUMemoryAllocatorType",
    "KernelGenerator",
    "MinkowskiAlgorithm",
    "PoolingMode",
    "RegionType",
    "SparseTensorOperationMode",
    "SparseTensorQuantizationMode",
    "convert_to_int_list",
    "convert_to_int_tensor",
    "get_kernel_volume",
]


class RegionType(IntEnum):
    HYPER_CUBE, HYPER_CROSS, CUSTOM = range(3)


class BroadcastMode(IntEnum):
    ELEMENTWISE_ADDITON, ELEMENTWISE_MULTIPLICATION = range(2)  # The spelling is the original's.


class PoolingMode(IntEnum):
    LOCAL_SUM_POOLING, LOCAL_AVG_POOLING, LOCAL_MAX_POOLING = range(3)
    GLOBAL_SUM_POOLING_DEFAULT, GLOBAL_AVG_POOLING_DEFAULT, GLOBAL_MAX_POOLING_DEFAULT = 3, 4, 5
    GLOBAL_SUM_POOLING_KERNEL, GLOBAL_AVG_POOLING_KERNEL, GLOBAL_MAX_POOLING_KERNEL = 6, 7, 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


class SparseTensorOperationMode(Enum):
    SEPARATE_COORDINATE_MANAGER, SHARE_COORDINATE_MANAGER = range(2)


class SparseTensorQuantizationMode(Enum):
    RANDOM_SUBSAMPLE, UNWEIGHTED_AVERAGE, UNWEIGHTED_SUM, NO_QUANTIZATION, MAX_POOL = range(5)
    SPLAT_LINEAR_INTERPOLATION = 5


# The next four choose among the original's kernels and allocators, and change no result.


class ConvolutionMode(IntEnum):
    DEFAULT, DIRECT_GEMM, COPY_GEMM = range(3)


class MinkowskiAlgorithm(IntEnum):
    DEFAULT, MEMORY_EFFICIENT, SPEED_OPTIMIZED = range(3)


class GPUMemoryAllocatorType(IntEnum):
    PYTORCH, CUDA = range(2)


class CoordinateMapType(IntEnum):
    CPU, CUDA = range(2)


def require(condition: object, message: str) -> None:
    """The original checks by `assert`, so the error is an `AssertionError` too."""
    if not condition:
        raise AssertedValueError(f"MinkowskiEngine: {message}")


def not_served(what: str, instead: str) -> NotImplementedError:
    return NotImplementedError(f"cvops' stand-in for MinkowskiEngine lacks {what}. {instead}")


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return per_axis("the size or stride", arg, dimension)


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32)


def get_kernel_volume(
    region_type: RegionType, kernel_size: Any, region_offset: Any, axis_types: Any, dimension: int
) -> int:
    if region_type == RegionType.CUSTOM or (region_offset is not None and len(region_offset)):
        raise not_served("custom regions", "Release 0.5.4 does not implement them either.")
    sides = per_axis("kernel_size", kernel_size, dimension)
    require(min(sides) > 0, f"kernel_size is {sides}; expected positive sides")
    if region_type == RegionType.HYPER_CUBE:
        require(axis_types is None, f"axis_types is {axis_types}; expected None for a cube")
        return math.prod(sides)
    require(math.prod(sides) % 2, f"kernel_size is {sides}; expected odd sides for a cross")
    return 1 + sum(sides) - dimension


class Region(NamedTuple):
    """The shape of a kernel. Layers with equal regions share their rulebooks."""

    size: tuple[int, ...]
    dilation: tuple[int, ...]
    is_cross: bool

    def offsets(self, tensor_stride: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Returns each tap's offset, in the order of the weights, with 0 for the batch index.

        In a cube the first axis changes fastest. An odd side is centred, and an even one starts at
        0. A cross has its centre first, and then each axis' positive and negative arm.
        """
        steps = [x * y for x, y in zip(self.dilation, tensor_stride)]
        if self.is_cross:
            axes = range(len(steps))
            return [(0,) * (1 + len(steps))] + [
                (0, *(place * steps[axis] * (other == axis) for other in axes))
                for axis, side in enumerate(self.size)
                for place in (*range(1, side // 2 + 1), *range(-(side // 2), 0))
            ]
        taps: list[tuple[int, ...]] = [(0,)]
        for side, step in zip(self.size, steps):
            first = -(side // 2) if side % 2 else 0
            taps = [(*tap, place * step) for place in range(first, first + side) for tap in taps]
        return taps


class KernelGenerator:
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: Any = -1,
    ) -> None:
        """As in the original, it is the layer that is transposed, and not `is_transpose`."""
        require(dimension and dimension > 0, f"dimension is {dimension}; expected at least 1")
        self.kernel_size = per_axis("kernel_size", kernel_size, dimension)
        self.kernel_stride = per_axis("stride", stride, dimension)
        self.kernel_dilation = per_axis("dilation", dilation, dimension)
        require(
            min(self.kernel_stride + self.kernel_dilation) > 0,
            f"stride is {stride} and dilation {dilation}; expected positive numbers",
        )
        self.region_type, self.axis_types = RegionType(region_type), axis_types
        self.region_offsets = torch.empty(0, dtype=torch.int32)
        self.dimension, self.expand_coordinates = dimension, expand_coordinates
        self.kernel_volume = get_kernel_volume(
            self.region_type, self.kernel_size, region_offsets, axis_types, dimension
        )
        # Despite its name, this says that the stride is 1. With one axis the original takes every
        # stride for 1, which decides the shape of a one-tap layer's weight in a checkpoint.
        self.requires_strided_coordinates = dimension == 1 or max(self.kernel_stride) == 1

    def region(self) -> Region:
        is_cross = self.region_type == RegionType.HYPER_CROSS
        return Region(tuple(self.kernel_size), tuple(self.kernel_dilation), is_cross)

    def get_kernel(self, tensor_stride: Any, is_transpose: bool) -> tuple[RegionType, Tensor, int]:
        return self.region_type, self.region_offsets, self.kernel_volume

    def describe(self) -> str:
        steps = f"stride={self.kernel_stride}, dilation={self.kernel_dilation}"
        return f"kernel_size={self.kernel_size}, {steps}"

    def __repr__(self) -> str:
        return f"KernelGenerator({self.describe()}, region_type={self.region_type.name})"
