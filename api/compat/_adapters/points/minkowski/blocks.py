"""The residual blocks of `MinkowskiEngine.modules`, with their checkpoints' names."""

from __future__ import annotations

from typing import Any

from torch import nn

from cvops.compat._adapters.points.minkowski import pointwise, spatial

__all__ = ["BasicBlock", "Bottleneck", "SEBasicBlock", "SEBottleneck", "SELayer"]

_layers: Any = pointwise  # It creates the nonlinearities from a list of names.


class _Residual(nn.Module):
    """Its stages are `conv1` and `norm1`, `conv2` and `norm2`, and so on."""

    expansion = 1
    _sides: tuple[int, ...]  # of each stage's kernel

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        widths, strided = [inplanes, planes, planes, planes * self.expansion], self._sides.index(3)
        for stage, side in enumerate(self._sides):
            steps = stride if stage == strided else 1, dilation if side == 3 else 1
            sizes = widths[stage], widths[stage + 1], side, *steps
            convolution = spatial.MinkowskiConvolution(*sizes, dimension=dimension)
            self.add_module(f"conv{stage + 1}", convolution)
            norm = pointwise.MinkowskiBatchNorm(widths[stage + 1], momentum=bn_momentum)
            self.add_module(f"norm{stage + 1}", norm)
        self.relu, self.downsample = _layers.MinkowskiReLU(inplace=True), downsample

    def _branch(self, x: Any) -> Any:
        for stage in range(1, len(self._sides) + 1):
            x = getattr(self, f"conv{stage}")(x if stage == 1 else self.relu(x))
            x = getattr(self, f"norm{stage}")(x)
        return x

    def forward(self, x: Any) -> Any:
        result = self._branch(x)
        result += x if self.downsample is None else self.downsample(x)
        return self.relu(result)


class BasicBlock(_Residual):
    _sides = 3, 3


class Bottleneck(_Residual):
    expansion, _sides = 4, (1, 3, 1)


class SELayer(nn.Module):
    def __init__(self, channel: int, reduction: int = 16, D: int = -1) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            pointwise.MinkowskiLinear(channel, channel // reduction),
            _layers.MinkowskiReLU(inplace=True),
            pointwise.MinkowskiLinear(channel // reduction, channel),
            _layers.MinkowskiSigmoid(),
        )
        self.pooling = spatial.MinkowskiGlobalPooling()
        self.broadcast_mul = spatial.MinkowskiBroadcastMultiplication()

    def forward(self, x: Any) -> Any:
        return self.broadcast_mul(x, self.fc(self.pooling(x)))


class SEBasicBlock(BasicBlock):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        reduction: int = 16,
        D: int = -1,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes, reduction)

    def _branch(self, x: Any) -> Any:
        return self.se(super()._branch(x))


class SEBottleneck(Bottleneck):
    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        D: int = 3,
        reduction: int = 16,
    ) -> None:
        super().__init__(inplanes, planes, stride, dilation, downsample, dimension=D)
        self.se = SELayer(planes * self.expansion, reduction)

    def _branch(self, x: Any) -> Any:
        return self.se(super()._branch(x))
