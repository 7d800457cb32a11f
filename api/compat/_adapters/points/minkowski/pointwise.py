"""The layers and functions that read only the features, and conversions to and from dense grids."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cvops.compat._adapters.points.minkowski.options import require
from cvops.compat._adapters.points.minkowski.spatial import MinkowskiModuleBase
from cvops.compat._adapters.points.minkowski.tensors import SparseTensor, TensorField

_NONLINEARITIES = """
    AdaptiveLogSoftmaxWithLoss AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish
    Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax
    Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold
"""
_FUNCTIONS = """
    alpha_dropout batch_norm celu dropout elu gelu glu gumbel_softmax hardshrink hardsigmoid
    hardswish hardtanh leaky_relu linear log_softmax logsigmoid normalize prelu relu relu6 rrelu
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy hinge_embedding_loss kl_div
    l1_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss
"""


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    MODULE: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        return input._with(self.module(input._F))


def _on_features(name: str, is_loss: bool) -> Callable[..., Any]:
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        result = getattr(nn.functional, name)(input._F, *args, **kwargs)
        return result if is_loss else input._with(result)

    function.__name__ = function.__qualname__ = name
    return function


FUNCTIONAL = {name: _on_features(name, False) for name in _FUNCTIONS.split()}
FUNCTIONAL |= {name: _on_features(name, True) for name in _LOSSES.split()}
# A pickle finds a class or a function by its name in this module.
globals().update(FUNCTIONAL)
for _name in _NONLINEARITIES.split():
    _members = {"MODULE": getattr(nn, _name), "__module__": __name__}
    globals()[f"Minkowski{_name}"] = type(
        f"Minkowski{_name}", (MinkowskiNonlinearityBase,), _members
    )


class MinkowskiSinusoidal(MinkowskiModuleBase):
    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (
            nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1)
        )

    def forward(self, input: Any) -> Any:
        return input._with(self.bias.addmm(input._F, self.kernel).sin() * self.coef)


class MinkowskiLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Any) -> Any:
        return input._with(self.linear(input._F))


class MinkowskiBatchNorm(nn.Module):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn: Any = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Any) -> Any:
        return input._with(self.bn(input._F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.bn = nn.SyncBatchNorm.convert_sync_batchnorm(self.bn, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each `MinkowskiBatchNorm`, and leaves torch's own norms as they are."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(module.bn.num_features).train(module.training)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


def _across(tensors: Any, combine: Callable[[list[Tensor]], Tensor]) -> Any:
    """Combines the features of tensors with one key. They may also come as one list."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        (tensors,) = tensors
    require(
        tensors and isinstance(tensors[0], (SparseTensor, TensorField)),
        "expected some SparseTensors, or some TensorFields",
    )
    for other in tensors[1:]:
        tensors[0]._is_same_key(other)
    result = tensors[0]._with(combine([x._F for x in tensors]))
    # The original forgets a field's mode here, so a later `sparse()` averages.
    result.quantization_mode = type(result).quantization_mode
    return result


def cat(*sparse_tensors: Any) -> Any:
    return _across(sparse_tensors, lambda rows: torch.cat(rows, 1))


def _sum(*sparse_tensors: Any) -> Any:
    return _across(sparse_tensors, lambda rows: sum(rows[1:], rows[0]))


def mean(*sparse_tensors: Any) -> Any:
    return _across(sparse_tensors, lambda rows: torch.stack(rows).mean(0))


def var(*sparse_tensors: Any) -> Any:
    return _across(sparse_tensors, lambda rows: torch.stack(rows).var(0, correction=0))


class _Stack(nn.Sequential):
    """Gives the same input to each of its modules, and combines their results."""

    _combine: Callable[..., Any]

    def forward(self, x: Any) -> Any:
        return self._combine([module(x) for module in self])


class MinkowskiStackCat(_Stack):
    _combine = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    _combine = staticmethod(_sum)


class MinkowskiStackMean(_Stack):
    _combine = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    _combine = staticmethod(var)


def dense_coordinates(shape: Any) -> Tensor:
    """Lists every site of a grid whose shape is (B, C, ...)."""
    require(len(shape) > 2, f"shape is {tuple(shape)}; expected (B, C) and at least one side")
    sides = shape[0], *shape[2:]
    return torch.cartesian_prod(*(torch.arange(side, dtype=torch.int32) for side in sides))


def to_sparse(
    x: Tensor, format: str | None = None, coordinates: Any = None, device: Any = None
) -> SparseTensor:
    """Keeps the cells that are not all zeros. The original does not read `coordinates`."""
    axes = format or "BC".ljust(x.dim(), "X")
    require(
        2 < len(axes) == x.dim() and axes.rfind("B") == 0 and axes.count("C") == 1,
        f"format is {axes!r} for {tuple(x.shape)}; expected B, and then C and at least one X",
    )
    grid = x.movedim(axes.index("C"), -1)
    sites = (grid != 0).any(-1).nonzero()
    return SparseTensor(grid[sites.unbind(1)], sites, device=device)


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    sites = dense_coordinates(dense_tensor.shape) if coordinates is None else coordinates
    features = dense_tensor.movedim(1, -1).flatten(0, -2)
    return SparseTensor(features, sites, device=dense_tensor.device)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: Any) -> SparseTensor:
        if isinstance(input, TensorField):
            return input.sparse()
        # The original removes zeros only if it has coordinates, and models were trained so.
        if self.remove_zeros and self.coordinates is not None:
            return to_sparse(input)
        return to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: torch.Size | None = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Any) -> Tensor:
        return x.F
