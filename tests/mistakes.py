"""Ways to get an op's arguments wrong, one argument at a time."""

import torch

ABSURD = 10**9, -(10**9), 2**63 - 1, -(2**63)


def malformed(tensor):
    """Never valid."""
    yield tensor.to(torch.complex64)
    yield torch.empty_like(tensor, dtype=torch.float8_e4m3fn)
    yield tensor.to("meta")
    if tensor.device.type in ("cpu", "cuda"):
        yield tensor.to_sparse()
    if not tensor.is_cpu:
        yield tensor.cpu()


def reshaped(tensor):
    """Valid at times: a map may have any height."""
    yield tensor[None]
    yield tensor[..., None]
    yield tensor[0]
    for axis in range(tensor.dim()):
        yield tensor.narrow(axis, 0, 0)
        yield tensor.narrow(axis, 0, tensor.shape[axis] - 1)
        yield torch.cat([tensor, tensor.narrow(axis, 0, 1)], axis)
    for dtype in torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16:
        yield tensor.to(dtype)


def resized(values):
    return [], values[1:], [*values, 1]


def absurd(option):
    if isinstance(option, float):
        return 1e9, -1e9, 1e300, 1e-300, torch.inf, -torch.inf, torch.nan
    if isinstance(option, (tuple, list)):
        return [(*option[:i], x, *option[i + 1 :]) for i in range(len(option)) for x in ABSURD]
    return () if isinstance(option, bool) else ABSURD


def variations(args, change, kind=torch.Tensor):
    for i, arg in enumerate(args):
        for changed in change(arg) if isinstance(arg, kind) else ():
            if changed is not arg:
                yield [*args[:i], changed, *args[i + 1 :]]


def small_changes(option):
    """Valid at times, since most ranges end at 0 or 1."""
    if isinstance(option, (bool, str)):
        return [not option] if isinstance(option, bool) else ["", "unknown"]
    if isinstance(option, (tuple, list)):
        items = enumerate(option)
        return [
            (*option[:i], x, *option[i + 1 :]) for i, item in items for x in small_changes(item)
        ]
    return [type(option)(x) for x in sorted({-1, 0, 1, option + 1, option * 2 + 7} - {option})]


def retyped(tensor):
    """The dtypes that `reshaped` leaves out, and no tensor at all."""
    yield None
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.int16, torch.complex64:
        if dtype != tensor.dtype:
            yield tensor.to(dtype)


def with_wild_indices(tensor):
    """Valid at times, as a class label may be any integer."""
    if tensor.dtype not in (torch.int32, torch.int64) or tensor.numel() == 0:
        return
    limits = torch.iinfo(tensor.dtype)
    for value in -2, -1, int(tensor.max()) + 1, 10**6, limits.min, limits.max:
        for place in 0, -1:
            changed = tensor.clone(memory_format=torch.contiguous_format)
            changed.view(-1)[place] = value
            yield changed


def describe_change(names, good, args):
    """Says which argument `variations` has changed, and to what."""
    ((name, arg),) = ((name, x) for name, x, was in zip(names, args, good) if x is not was)
    if not isinstance(arg, torch.Tensor):
        return f"{name}={arg!r}"
    has_indices = arg.dtype in (torch.int32, torch.int64) and arg.numel()
    ends = f", from {arg.flatten()[0]} to {arg.flatten()[-1]}" if has_indices else ""
    return f"{name} of {arg.dtype} and shape {tuple(arg.shape)}{ends}"
