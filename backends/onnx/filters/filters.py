from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from cvops.backends.common.core.native import working_dtype
from cvops.backends.onnx import in_float32
from cvops.backends.python.filters import bias_act
from cvops.backends.python.filters.upfirdn2d import filtered, spread
from cvops.registry.onnx import lowerings, node
from cvops.registry.torch_internals import untraced


def _upfirdn2d(
    input: Tensor,
    filter: Tensor,
    up: Sequence[int],
    down: Sequence[int],
    padding: Sequence[int],
    flip_filter: bool,
    gain: float,
) -> Tensor:
    maps, taps = spread(input, up, padding), filter.to(working_dtype(input))
    return filtered(_correlate, maps, taps, down, flip_filter, gain)


def _correlate(maps: Tensor, taps: Tensor, *strides: int) -> Tensor:
    """Emits a Conv node, since TorchScript's exporter rejects `conv2d` with a computed shape."""
    with untraced():
        channels = int(maps.shape[1])
    sides = [(n - k) // s + 1 for n, k, s in zip(maps.shape[2:], taps.shape, strides)]
    inputs = maps, taps.to(maps.dtype)[None, None].repeat(channels, 1, 1, 1)
    shape = maps.shape[0], channels, *sides
    return node("Conv", 11, inputs, shape, maps.dtype, group=channels, strides=list(strides))


def _bias_act(
    input: Tensor,
    bias: Tensor | None,
    dim: int,
    act: str,
    alpha: float,
    gain: float,
    clamp: float | None,
) -> Tensor:
    u = bias_act.biased(input, bias, dim)
    single_operators: dict[str, Callable[[Tensor], Tensor]] = {
        "relu": F.relu,
        "lrelu": partial(F.leaky_relu, negative_slope=alpha),
        "elu": F.elu,
        "selu": F.selu,
        "softplus": F.softplus,
    }
    activate = single_operators.get(act, lambda u: bias_act.ACTIVATIONS[act](u, alpha))
    result = activate(u) * gain
    return (result if clamp is None else result.clamp(-clamp, clamp)).to(input.dtype)


def _filtered_lrelu(
    input: Tensor,
    filter_up: Tensor,
    filter_down: Tensor,
    bias: Tensor | None,
    padding: Sequence[int],
    gain: float,
    slope: float,
    clamp: float,
    flip_filter: bool,
) -> Tensor:
    maps = input.to(working_dtype(input))
    with untraced():
        up = int(filter_up.shape[0]) // 6
    maps = maps if bias is None else maps + bias.to(maps.dtype)[:, None, None]
    v = F.leaky_relu(
        _upfirdn2d(maps, filter_up, (up, up), (1, 1), padding, flip_filter, gain * up * up), slope
    )
    v = v.clamp(-clamp, clamp) if clamp < 1e38 else v
    return _upfirdn2d(v, filter_down, (1, 1), (2, 2), (0, 0, 0, 0), flip_filter, 1.0).to(
        input.dtype
    )


lowerings.update(filtered_lrelu=in_float32(_filtered_lrelu))
lowerings.update(upfirdn2d=in_float32(_upfirdn2d), bias_act=in_float32(_bias_act))
