"""Training that is meant for several GPUs: DataParallel, DistributedDataParallel and NCCL."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from cvops.compat import Adapter
from cvops.compat.device._target import Target, rewrite_arguments
from cvops.registry.torch_internals import SYNC_BATCH_NORM_CHECK


def install(adapter: Adapter, target: Target) -> None:
    if not target.is_like_cuda:  # torch's DataParallel finds such devices by itself.
        _run_data_parallel_on_one_device(adapter)
    if dist.is_available():
        _redirect_process_groups(adapter, target)
        if target.is_cpu:
            _allow_sync_batch_norm_on_the_cpu(adapter)


def _to_the_gpu(value: Any) -> Any:
    """Moves the tensors in nested containers, as DataParallel does with its inputs."""
    if isinstance(value, Tensor):
        return value.cuda()
    if isinstance(value, dict):
        return type(value)([(key, _to_the_gpu(each)) for key, each in value.items()])
    if isinstance(value, (tuple, list)):
        items = [_to_the_gpu(each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def _run_data_parallel_on_one_device(adapter: Adapter) -> None:
    @wraps(nn.DataParallel.__init__)
    def initialize(
        self: Any,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        nn.Module.__init__(self)
        # Subclasses, such as mmcv's, take an empty list to mean that nothing is to be scattered.
        self.module, self.device_ids, self.dim = module.to("cuda"), [], dim

    def forward(self: Any, *inputs: Any, **kwargs: Any) -> Any:
        return self.module(*_to_the_gpu(inputs), **_to_the_gpu(kwargs))

    def data_parallel(
        module: nn.Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not isinstance(inputs, tuple):
            inputs = () if inputs is None else (inputs,)
        return module(*_to_the_gpu(inputs), **_to_the_gpu(module_kwargs or {}))

    adapter.replace(nn.DataParallel, "__init__", initialize)
    adapter.replace(nn.DataParallel, "forward", forward)
    adapter.replace(nn.parallel, "data_parallel", data_parallel, in_importers=False)


def _redirect_process_groups(adapter: Adapter, target: Target) -> None:
    own_backend = dist.Backend.default_device_backend_map.get(target.type, "gloo")

    def translate_devices(arguments: dict[str, Any]) -> None:
        for name in arguments.keys() & {"device_id", "device_ids", "output_device"}:
            value = arguments[name]
            if not target.is_like_cuda:
                arguments[name] = None
            elif isinstance(value, torch.device):
                arguments[name] = target.translate(value)

    def translate_group(arguments: dict[str, Any]) -> None:
        translate_devices(arguments)
        if "nccl" in str(arguments["backend"]).lower():
            arguments.update(backend=own_backend, pg_options=None)

    def translate_first_group(arguments: dict[str, Any]) -> None:
        arguments["backend"] = arguments["backend"] or "nccl"  # That is the default with a GPU.
        translate_group(arguments)

    rewrite_arguments(adapter, dist, "init_process_group", translate_first_group)
    rewrite_arguments(adapter, dist, "new_group", translate_group)
    rewrite_arguments(adapter, dist, "barrier", translate_devices)
    rewrite_arguments(adapter, nn.parallel.DistributedDataParallel, "__init__", translate_devices)


def _allow_sync_batch_norm_on_the_cpu(adapter: Adapter) -> None:
    original = nn.SyncBatchNorm.forward

    @wraps(original)
    def forward(layer: nn.SyncBatchNorm, input: Tensor) -> Tensor:
        if layer.training and dist.is_initialized():
            return _sync_batch_norm(layer, input)
        return original(layer, input)

    adapter.replace(nn.SyncBatchNorm, "forward", forward)
    adapter.replace(nn.parallel.DistributedDataParallel, SYNC_BATCH_NORM_CHECK, lambda *_: None)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def _sync_batch_norm(layer: Any, input: Tensor) -> Tensor:
    """Normalises over the batches of all ranks, which torch can do only on GPUs."""
    group, channels = layer.process_group, input.shape[1]
    values = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
    dims = list(range(input.dim() - 1))
    count = int(_SumOverRanks.apply(torch.tensor(input.numel() // channels), group))
    mean = _SumOverRanks.apply(values.sum(dims), group) / count
    centered = values - mean
    variance = _SumOverRanks.apply(centered.square().sum(dims), group) / count
    if layer.track_running_stats:
        with torch.no_grad():
            batches = int(layer.num_batches_tracked.add_(1))
            momentum = 1 / batches if layer.momentum is None else layer.momentum
            unbiased = variance * count / max(count - 1, 1)
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), momentum)
            layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), momentum)
    result = centered * torch.rsqrt(variance + layer.eps)
    if layer.weight is not None:
        result = result * layer.weight
    if layer.bias is not None:
        result = result + layer.bias
    return result.movedim(-1, 1).to(input.dtype)
