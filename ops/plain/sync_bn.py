"""Batch normalisation with statistics from every rank."""

from __future__ import annotations

import copy
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from cvops.ops.core._arguments import describe
from cvops.registry.checks import AssertedValueError
from cvops.registry.tensors import reshaped, widened

__all__ = ["SyncBatchNorm"]


class _SumOverRanks(torch.autograd.Function):
    """A differentiable all-reduce."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


class _WithMeanGradient(torch.autograd.Function):
    """The identity, whose backward pass averages the gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group) / distributed.get_world_size(ctx.group), None


def _statistics(values: Tensor, layer: Any, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each channel's mean and biased variance over all ranks, and the values per channel.

    `values` is (N, C, L). The count stays a tensor, so the host never waits for the device.
    """
    count = values.shape[0] * values.shape[2]
    if not torch.compiler.is_compiling() and count:
        variance, mean = torch.var_mean(values, (0, 2), correction=0)
    # This form also works for an empty batch, which a compiled graph cannot rule out.
    else:
        divisor: Any = torch.sym_max(count, 1)
        mean = values.sum((0, 2)) / divisor
        variance = (values - mean[:, None]).square().sum((0, 2)) / divisor
    rows = torch.cat([mean, variance, mean.new_full((1,), count)])[None]
    if ranks > 1:
        # Each rank fills its own row and leaves the others zero, so the sum is an all-gather.
        rank = distributed.get_rank(layer.group)
        rows = _SumOverRanks.apply(F.pad(rows, (0, 0, rank, ranks - 1 - rank)), layer.group)
    means, variances, counts = rows.split([len(mean), len(mean), 1], 1)
    total = counts.detach().sum()
    rank_weights = counts.detach() / total.clamp(min=1)
    mean = (rank_weights * means).sum(0)
    return mean, (rank_weights * (variances + (means - mean).square())).sum(0), total


@torch.no_grad()
def _update_running_stats(layer: Any, mean: Tensor, variance: Tensor, count: Tensor) -> None:
    layer.num_batches_tracked += 1
    rate = (count > 0) * (
        1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    )
    unbiased = variance * torch.where(count > 1, count / (count - 1), 1)
    for running, value in (layer.running_mean, mean), (layer.running_var, unbiased):
        running += (rate * (value - running)).to(running.dtype)


class SyncBatchNorm(nn.Module):
    """Batch normalisation whose statistics cover every rank of a process group, on any device.

    Every value counts equally, as if all ranks' inputs were one batch. The gradients of `weight`
    and `bias` are averaged over the ranks. As in mmcv, `weight` starts uniformly random between 0
    and 1, where torch's starts at 1.

    Args:
        num_features: C, the input's channels.
        eps: added to the variance before its square root is taken.
        momentum: the weight of a new batch in the running statistics, or None for a cumulative
            average.
        affine: whether to learn a scale and a shift for each channel.
        track_running_stats: whether to keep running statistics, and use them in evaluation mode.
        group: the process group, by default all ranks. If `torch.distributed` is not initialised,
            the layer uses this process's batch alone.
        stats_mode: "default" or "N". In mmcv it chooses how the ranks are weighted. Here both give
            the same result.

    Shape:
        - Input: (N, C, ...).
        - Output: the same shape.

    State dict:
        - With `affine`: `weight` and `bias`, each (C,).
        - With `track_running_stats`: `running_mean` and `running_var`, each (C,), and the scalar
            `num_batches_tracked`.

    Example:
        >>> import torch
        >>> layer = SyncBatchNorm(1, affine=False)
        >>> layer(torch.tensor([[1.0], [3.0]])).flatten().round()
        tensor([-1.,  1.])
        >>> layer.running_mean  # a tenth of the way from 0 to the batch's mean
        tensor([0.2000])
    """

    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        group: distributed.ProcessGroup | None = None,
        stats_mode: Literal["default", "N"] = "default",
    ) -> None:
        super().__init__()
        if stats_mode not in ("default", "N"):
            raise AssertedValueError(f"stats_mode is {stats_mode!r}; expected 'default' or 'N'")
        self.num_features, self.eps, self.momentum, self.affine = (
            num_features,
            eps,
            momentum,
            affine,
        )
        self.track_running_stats, self.group, self.stats_mode = (
            track_running_stats,
            group,
            stats_mode,
        )
        for name in "weight", "bias":
            self.register_parameter(
                name, nn.Parameter(torch.empty(num_features)) if affine else None
            )
        tracked = {
            "running_mean": torch.empty(num_features),
            "running_var": torch.empty(num_features),
        }
        for name, buffer in {**tracked, "num_batches_tracked": torch.tensor(0)}.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def __getstate__(self) -> dict[str, Any]:
        """Stores the default process group as None, since a group cannot be pickled."""
        is_world = distributed.is_available() and self.group is distributed.group.WORLD
        return {**nn.Module.__getstate__(self), "group": None if is_world else self.group}

    def __deepcopy__(self, memo: dict[int, Any]) -> SyncBatchNorm:
        """Copies everything but the process group, which the copy shares."""
        duplicate = memo[id(self)] = type(self).__new__(type(self))
        state = {**nn.Module.__getstate__(self), "group": None}
        duplicate.__setstate__(copy.deepcopy(state, memo) | {"group": self.group})
        return duplicate

    def reset_running_stats(self) -> None:
        for buffer, value in zip(self.buffers(recurse=False), (0, 1, 0)):
            buffer.fill_(value)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        for parameter, fill in zip(
            self.parameters(recurse=False), (nn.init.uniform_, nn.init.zeros_)
        ):
            fill(parameter)

    def forward(self: Any, input: Tensor) -> Tensor:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"SyncBatchNorm: input has shape {tuple(input.shape)}; "
                f"expected (N, C={self.num_features}, ...)"
            )
        if self.track_running_stats and not self.training:
            return F.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        is_distributed = distributed.is_available() and distributed.is_initialized()
        ranks = distributed.get_world_size(self.group) if is_distributed else 1
        values = widened(input)[..., None].flatten(2)
        mean, variance, count = _statistics(values, self, ranks)
        if self.track_running_stats:
            _update_running_stats(self, mean, variance, count)
        scale, shift = (variance + self.eps).rsqrt(), torch.zeros_like(mean)
        if self.affine:
            both = torch.stack([self.weight, self.bias]).to(mean.dtype)
            weight, shift = _WithMeanGradient.apply(both, self.group) if ranks > 1 else both
            scale = scale * weight
        normed = torch.addcmul(shift[:, None], values - mean[:, None], scale[:, None])
        return reshaped(normed.to(input.dtype).contiguous(), input.shape)

    def extra_repr(self) -> str:
        return describe(self, "num_features", "eps", "momentum", "stats_mode")
