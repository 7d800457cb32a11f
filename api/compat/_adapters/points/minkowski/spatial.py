"""The layers that read their input's coordinates."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from cvops.compat._adapters.points.minkowski import functions
from cvops.compat._adapters.points.minkowski.manager import Key
from cvops.compat._adapters.points.minkowski.options import (
    BroadcastMode,
    ConvolutionMode,
    KernelGenerator,
    PoolingMode,
    require,
)
from cvops.compat._adapters.points.minkowski.tensors import SparseTensor


class MinkowskiModuleBase(nn.Module):
    pass


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


def _check_input(layer: Any, input: Any) -> None:
    if not isinstance(input, SparseTensor):
        require(False, f"{type(layer).__name__} got {type(input).__name__}; expected SparseTensor")
    if layer.dimension != input._manager.D:
        require(False, f"{type(layer).__name__} got D={input.D}; expected {layer.dimension}")


def _get_coordinate_map_key(
    input: Any, coordinates: Any = None, tensor_stride: Any = 1, expand_coordinates: bool = False
) -> Key:
    given = None if expand_coordinates else _given_key(input, coordinates, tensor_stride)
    return given or Key(1 + input.D)


def _given_key(input: Any, coordinates: Any, tensor_stride: Any = 1) -> Key | None:
    """Returns the key of the output sites that the caller chose, if any."""
    if coordinates is None or isinstance(coordinates, Key):
        return functions.if_set(coordinates)
    if isinstance(coordinates, Tensor):
        return input._manager.insert(coordinates, tensor_stride)[0]
    input._check_manager(coordinates)
    return coordinates.coordinate_key


class _Weighted(MinkowskiModuleBase):
    in_channels: int
    out_channels: int
    kernel_generator: KernelGenerator

    def _create_parameters(self, shape: tuple[int, ...], bias: bool, is_transpose: bool) -> None:
        # The original's parameters are float32, whatever torch's default is.
        self.kernel = nn.Parameter(torch.empty(shape, dtype=torch.float32))
        self.bias = nn.Parameter(self.kernel.new_empty(1, self.out_channels)) if bias else None
        self.reset_parameters(is_transpose)

    def reset_parameters(self, is_transpose: bool = False) -> None:
        channels = self.out_channels if is_transpose else self.in_channels
        bound = max(channels * self.kernel_generator.kernel_volume, 1) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {self.kernel_generator.describe()}"


class MinkowskiConvolutionBase(_Weighted):
    """`kernel` is (taps, I, O), or (I, O) if there is one tap and no stride. `bias` is (1, O)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: Any = -1,
    ) -> None:
        super().__init__()
        kernel = kernel_generator or KernelGenerator(
            kernel_size, stride, dilation, dimension=dimension
        )
        require(
            dimension == kernel.dimension, f"dimension is {dimension}; expected the generator's"
        )
        kernel.expand_coordinates = expand_coordinates
        self.in_channels, self.out_channels, self.dimension = in_channels, out_channels, dimension
        self.kernel_generator, self.is_transpose = kernel, is_transpose
        self.convolution_mode = convolution_mode
        self.use_mm = kernel.kernel_volume == 1 and kernel.requires_strided_coordinates
        taps = () if self.use_mm else (kernel.kernel_volume,)
        self._create_parameters((*taps, in_channels, out_channels), bias, is_transpose)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        _check_input(self, input)
        features, weight, bias, kernel = input._F, self.kernel, self.bias, self.kernel_generator
        if self.use_mm:  # The original stays on the input's sites here, even if others are given.
            return input._with(
                features.mm(weight) if bias is None else bias.addmm(features, weight)
            )
        # For a plain tensor of sites, the original mistakes `expand_coordinates` for their tensor
        # stride. The layers after it were trained with that stride, so it stays.
        target = _given_key(input, coordinates, int(kernel.expand_coordinates))
        ends = input.coordinate_key, target, input._manager
        result = functions.convolve(features, weight, bias, kernel, *ends, self.is_transpose)
        return SparseTensor._on(*result, input._manager)


class _Convolution(MinkowskiConvolutionBase):
    _is_transpose = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, dilation
        kind = self._is_transpose, expand_coordinates, convolution_mode
        super().__init__(*sizes, bias, kernel_generator, *kind, dimension)


class MinkowskiConvolution(_Convolution):
    pass


class MinkowskiConvolutionTranspose(_Convolution):
    _is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(MinkowskiConvolutionBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: ConvolutionMode = ConvolutionMode.DEFAULT,
        dimension: Any = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, dilation
        super().__init__(*sizes, bias, kernel_generator, True, True, convolution_mode, dimension)


class MinkowskiChannelwiseConvolution(_Weighted):
    """`kernel` is (taps, C), and `bias` is (1, C)."""

    def __init__(
        self,
        in_channels: int,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        dimension: Any = -1,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(
            kernel_size, stride, dilation, dimension=dimension
        )
        self.in_channels, self.out_channels, self.dimension = in_channels, in_channels, dimension
        self.kernel_shape = self.kernel_generator.kernel_volume, in_channels
        self._create_parameters(self.kernel_shape, bias, False)

    def forward(self, input: SparseTensor, coords: Any = None) -> SparseTensor:
        """The original does not read `coords`."""
        _check_input(self, input)
        kernel, source, manager = self.kernel_generator, input.coordinate_key, input._manager
        ends = source, manager.stride(source, kernel.kernel_stride), manager
        operands = input._F, self.kernel[:, None], self.bias, kernel
        result = functions.convolve(*operands, *ends, False, self.in_channels)
        return SparseTensor._on(*result, manager)


class MinkowskiPoolingBase(MinkowskiModuleBase):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        pooling_mode: PoolingMode = PoolingMode.LOCAL_AVG_POOLING,
        dimension: Any = -1,
    ) -> None:
        super().__init__()
        self.kernel_generator = kernel_generator or KernelGenerator(
            kernel_size, stride, dilation, dimension=dimension
        )
        self.is_transpose, self.pooling_mode, self.dimension = is_transpose, pooling_mode, dimension

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        _check_input(self, input)
        pool = functions.unpool if self.is_transpose else functions.pool
        ends = input.coordinate_key, _given_key(input, coordinates), input._manager
        result = pool(input._F, self.pooling_mode, self.kernel_generator, *ends)
        return SparseTensor._on(*result, input._manager)

    def extra_repr(self) -> str:
        return self.kernel_generator.describe()


class _Pooling(MinkowskiPoolingBase):
    _mode: PoolingMode

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: Any = None,
    ) -> None:
        sizes = kernel_size, stride, dilation
        super().__init__(*sizes, kernel_generator, False, self._mode, dimension)


class MinkowskiSumPooling(_Pooling):
    _mode = PoolingMode.LOCAL_SUM_POOLING


class MinkowskiAvgPooling(_Pooling):
    _mode = PoolingMode.LOCAL_AVG_POOLING


class MinkowskiMaxPooling(_Pooling):
    _mode = PoolingMode.LOCAL_MAX_POOLING


class MinkowskiPoolingTranspose(MinkowskiPoolingBase):
    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: Any = None,
    ) -> None:
        sizes = kernel_size, stride, dilation
        super().__init__(*sizes, kernel_generator, is_transpose=True, dimension=dimension)
        if kernel_generator is None:
            self.kernel_generator.expand_coordinates = expand_coordinates


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    _mode = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._mode if mode is None else PoolingMode(mode)
        require(self.pooling_mode.name.startswith("GLOBAL"), f"mode is {mode!r}; expected a global")

    def forward(self, input: Any, coordinates: Any = None) -> SparseTensor:
        ends = input.coordinate_key, _given_key(input, coordinates), input._manager
        result = functions.pool_scenes(input._F, self.pooling_mode, *ends)
        return SparseTensor._on(*result, input._manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    _mode = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    _mode = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class MinkowskiBroadcastAddition(MinkowskiModuleBase):
    operation_type = BroadcastMode.ELEMENTWISE_ADDITON

    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        keys = input.coordinate_key, input_glob.coordinate_key
        operands = input._F, input_glob._F, self.operation_type
        return input._with(functions.broadcast(*operands, *keys, input._manager))


class MinkowskiBroadcastMultiplication(MinkowskiModuleBase):
    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION
    forward = MinkowskiBroadcastAddition.forward


class MinkowskiBroadcast(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        return input._with(functions.spread(input_glob._F, input.coordinate_key, input._manager))


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    def forward(self, input: SparseTensor, input_glob: SparseTensor) -> SparseTensor:
        return input._with(torch.cat([input._F, super().forward(input, input_glob)._F], 1))


class _InstanceNorm(MinkowskiModuleBase):
    eps: float

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        rows = functions.normalize(input._F, input.coordinate_key, input._manager, self.eps)
        return input._with(self.bias.addcmul(rows, self.weight))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiInstanceNorm(_InstanceNorm):
    eps = 1e-8


class MinkowskiStableInstanceNorm(_InstanceNorm):
    eps = 1e-6


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        result = functions.prune(input._F, mask, input.coordinate_key, input._manager)
        return SparseTensor._on(*result, input._manager)


class MinkowskiUnion(MinkowskiModuleBase):
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        require(len(inputs) > 1, f"MinkowskiUnion got {len(inputs)} tensors; expected at least 2")
        for each in inputs:
            inputs[0]._check_manager(each)
        keys, manager = [x.coordinate_key for x in inputs], inputs[0]._manager
        return SparseTensor._on(*functions.unite([x._F for x in inputs], keys, manager), manager)


class MinkowskiInterpolation(MinkowskiModuleBase):
    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        values = input.features_at_coordinates(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return values
        *rows, weights = input._manager.interpolation_map_weight(input.coordinate_key, tfield)
        return values, *[tuple(rows)] * self.return_kernel_map, *[weights] * self.return_weights
