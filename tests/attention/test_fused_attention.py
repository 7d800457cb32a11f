"""With fixed references the fused op has its own backward pass, which parity does not reach."""

import pytest
import torch
from support import RECORDS, every_real_device, running_on

import cvops
from cvops.testing import assert_matches

RECORD = RECORDS["fused_ms_deform_attn"]


def results(args):
    leaves = [args[i].requires_grad_() for i in (0, 3, 4)]
    result = cvops.fused_ms_deform_attn(*args)
    upstream = torch.arange(result.numel()).sin().view_as(result).to(result)
    return result, *torch.autograd.grad(result, leaves, upstream)


@every_real_device
@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [(torch.float32, None), (torch.float64, None), (torch.half, None), (torch.half, torch.float32)],
    ids=str,
)
def test_gradients_with_fixed_references(device, dtype, geometry):
    for sample in *RECORD.samples(), *RECORD.empty():
        with running_on("python"):
            expected = results(RECORD.arguments(sample, "cpu", dtype, geometry))
        with running_on(device):
            actual = results(RECORD.arguments(sample, device, dtype, geometry))
        for name, *pair in zip(("result", "value", "offsets", "logits"), actual, expected):
            assert_matches(*pair, f"{sample.name}, {name}")


@every_real_device
@pytest.mark.parametrize("columns", [2, 4])
def test_it_is_the_plain_op_of_the_layers_locations_and_softmax(device, columns):
    value, shapes, starts, offsets, logits, _ = RECORD.arguments(RECORD.samples()[2], device)
    references = torch.rand(*logits.shape[:2], 2, columns, device=device)
    offsets, logits = torch.randn_like(offsets), logits * 30  # whose exponentials would overflow
    spread = references[:, :, None, :, None]
    unit = 1 / shapes.flip(1)[:, None] if columns == 2 else spread[..., 2:] / (2 * logits.shape[4])
    weights = logits.flatten(3).softmax(-1).view_as(logits)
    assert_matches(
        cvops.fused_ms_deform_attn(value, shapes, starts, offsets, logits, references),
        cvops.ms_deform_attn(value, shapes, starts, spread[..., :2] + offsets * unit, weights),
    )
