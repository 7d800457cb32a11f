"""The copy with which plans convert a tensor's layout and dtype."""

from itertools import product

import pytest
import torch
from support import LAYOUTS, every_real_backend, lazily_negated, only_if, variants_of

from cvops.backends.common.core.native import launch

FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool

native = only_if(lambda backend: backend in ("cpu", "cuda"))


def copied(source, target):
    launch("copy_strided", source, target)
    return target


@every_real_backend
@native
def test_every_pair_of_dtypes_converts_as_in_torch(device, backend):
    """More elements than one piece holds, and no multiple of a vector."""
    pairs = list(product(FLOATS + INTEGERS, repeat=2))
    for given, wanted in (pair for _ in variants_of(backend) for pair in pairs):
        values = torch.rand(601, dtype=torch.float64) * 100
        if torch.uint8 not in (given, wanted):
            values -= 50
        values[:3] = 0
        if given in FLOATS and wanted in FLOATS:
            values[3:8] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e-7, 1e30])
        source = values.to(device, given)
        for part in source, source[::2]:
            result = copied(part, part.new_empty(part.shape, dtype=wanted))
            torch.testing.assert_close(result, part.to(wanted), rtol=0, atol=0, equal_nan=True)


@every_real_backend
@native
@pytest.mark.parametrize("shape", [(1,), (700, 3), (3, 700), (2, 5, 1, 40), (2, 40000)], ids=str)
def test_any_strides_on_either_side(device, backend, shape):
    layouts = [x for x in LAYOUTS if x is not lazily_negated]
    values = torch.randn(shape, device=device)
    for read, written, dtype in product(layouts, layouts, (torch.float32, torch.float16)):
        target = written(torch.zeros_like(values, dtype=dtype))
        assert torch.equal(copied(read(values), target), values.to(dtype))
    repeated = values[:1].expand(shape)
    assert torch.equal(copied(repeated, torch.empty_like(values)), repeated)
