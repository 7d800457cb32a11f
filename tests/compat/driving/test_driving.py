"""The extensions of bird's-eye pooling, of SparseDrive and MapTR, and flash-attn's names."""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch
from support import every_real_device

import cvops.compat
from cvops.compat import MissingKernel
from cvops.testing import op_records


def assert_gradients_match(gradients, expected, inputs, upstream):
    torch.testing.assert_close(list(gradients), torch.autograd.grad(expected, inputs, upstream))


@every_real_device
def test_the_first_bev_pool_reads_cells_as_row_column_layer_and_image(project, device):
    project.write("detector.ops.other")
    extension = import_module("detector.ops.bev_pool_ext")
    cells = torch.tensor([[3, 4, 0, 1], [3, 4, 0, 1], [0, 1, 2, 0], [0, 5, 0, 0]], device=device)
    runs = torch.tensor([[2, 1, 1], [0, 2, 3]], device=device).int()
    rows, grid = torch.randn(4, 6, device=device), (2, torch.tensor(3), 4, 5)
    expected = torch.zeros(2, 3, 4, 5, 6, device=device)
    expected[1, 0, 3, 4], expected[0, 2, 0, 1] = rows[0] + rows[1], rows[2]
    torch.testing.assert_close(
        extension.bev_pool_forward(rows, cells.int(), *runs, *grid), expected
    )
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        extension.bev_pool_backward(grad, cells.int(), *runs, *grid),
        torch.stack([grad[1, 0, 3, 4], grad[1, 0, 3, 4], grad[0, 2, 0, 1], 0 * rows[3]]),
    )


@every_real_device
def test_the_second_bev_pool_fills_its_arguments(project, device):
    extension = import_module("bev_pool_v2_ext")
    depth = torch.rand(1, 1, 2, 2, 2, device=device, requires_grad=True)
    features = torch.randn(1, 1, 2, 2, 3, device=device, requires_grad=True)
    lists = torch.tensor([[0, 5, 1, 6], [0, 1, 1, 2], [1, 1, 3, 3]], device=device).int()
    runs = torch.tensor([[2, 2], [0, 2]], device=device).int()
    products = depth.flatten()[lists[0], None] * features.view(4, 3)[lists[1]]
    expected = products.new_zeros(4, 3).index_add(0, lists[2], products).view(1, 1, 2, 2, 3)
    out, grad = torch.zeros_like(expected), torch.randn_like(expected)
    extension.bev_pool_v2_forward(depth, features, out, *lists, *runs)
    torch.testing.assert_close(out, expected)
    gradients = torch.zeros_like(depth), torch.zeros_like(features)
    runs = torch.tensor([[1, 2, 1], [0, 1, 3]], device=device).int()
    with torch.no_grad():
        extension.bev_pool_v2_backward(grad, *gradients, depth, features, *lists, *runs)
    assert_gradients_match(gradients, expected, (depth, features), grad)


def test_flashoccs_other_extensions_fail_or_build_only_when_called(project):
    program = project.run("""
        from torch.utils.cpp_extension import load
        from bev_pool_ext import bev_max_pool_forward
        from nearest_assign_ext import nearest_assign_forward
        dvr = load("dvr", sources=["lib/dvr/dvr.cpp"])
    """)
    assert not project.build.called
    for function in program.bev_max_pool_forward, program.nearest_assign_forward:
        with pytest.raises(MissingKernel):
            function()
    with pytest.raises(RuntimeError, match="no nvcc"):
        program.dvr.render_forward()


@every_real_device
def test_deformable_aggregation_adds_to_its_gradients(project, device):
    extension = import_module("deformable_aggregation_ext")
    record = op_records()["deformable_aggregation"]
    args = record.arguments(record.smooth()[0], device)
    args[1:3] = (each.int() for each in args[1:3])
    inputs = [args[i].requires_grad_() for i in record.differentiable]
    expected = cvops.deformable_aggregation(*args)
    grad, gradients = torch.randn_like(expected), [torch.ones_like(each) for each in inputs]
    with torch.no_grad():
        torch.testing.assert_close(extension.deformable_aggregation_forward(*args), expected)
        extension.deformable_aggregation_backward(*args, grad, *gradients)
    assert_gradients_match([each - 1 for each in gradients], expected, inputs, grad)
    with pytest.raises(MissingKernel, match=r"and not \(N, S, C\)"):
        extension.deformable_aggregation_forward(args[0][None], *args[1:])


@every_real_device
def test_geometric_kernel_attention_reads_clamped_pixels(project, device):
    extension = import_module("GeometricKernelAttention")
    shapes, starts = (torch.tensor(x, device=device) for x in ([[3, 7], [2, 5]], [0, 21]))
    value = torch.randn(1, 31, 2, 4, device=device, requires_grad=True)
    pixels = torch.randint(-2, 9, (1, 6, 2, 2, 3, 2), device=device)
    pixels[0, 0, 0, 0, 0] = torch.tensor([2**62, -(2**62)])
    weights = torch.rand(1, 6, 2, 2, 3, device=device, requires_grad=True)
    x, y = torch.minimum(pixels.clamp(min=0), shapes.flip(1)[:, None] - 1).unbind(-1)
    heads = torch.arange(2, device=device)[:, None, None]
    samples = value[0, starts[:, None] + y * shapes[:, 1:] + x, heads]
    expected = (samples * weights[..., None]).sum((3, 4)).flatten(2)
    args, grad = (value, shapes, starts, pixels, weights), torch.randn_like(expected)
    with torch.no_grad():
        actual = extension.geometric_kernel_attn_cuda_forward(*args, 64)
        gradients = extension.geometric_kernel_attn_cuda_backward(*args, grad, 64)
    torch.testing.assert_close(actual, expected)
    assert_gradients_match(gradients, expected, (value, weights), grad)


@pytest.fixture
def flash_attn(project):
    if find_spec("flash_attn"):
        pytest.skip("flash-attn is installed")
    adapter = cvops.compat.adapters()["flash-attn"]
    assert adapter.optional
    adapter.install()
    yield import_module("flash_attn")
    adapter.uninstall()


@every_real_device
def test_flash_attention_on_batches_and_unpacked_tensors(flash_attn, device):
    qkv = torch.randn(2, 5, 3, 4, 8, device=device)
    q, k, v = qkv.unbind(2)
    is_hidden = torch.ones(5, 5, device=device).triu(1).bool()
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k).masked_fill(is_hidden, -torch.inf) * 0.3
    expected = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(3), v)
    tokens = (each.flatten(0, 1) for each in (q, k, v))
    ends, options = torch.tensor([0, 5, 10], device=device).int(), (0.0, 0.3, True)
    for actual in (
        flash_attn.flash_attn_func(q, k, v, *options),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options),
        flash_attn.flash_attn_qkvpacked_func(qkv, *options),
        flash_attn.flash_attn_varlen_func(*tokens, ends, ends, 5, 5, *options).view_as(q),
    ):
        torch.testing.assert_close(actual, expected)


@every_real_device
def test_flash_attention_shares_heads_and_gives_zero_without_keys(flash_attn, device):
    q, kv = torch.randn(5, 4, 8, device=device), torch.randn(1, 2, 2, 8, device=device)
    boundaries = [torch.tensor(each, device=device).int() for each in ([0, 3, 5], [0, 1, 1])]
    output = flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *boundaries, 3, 1, causal=True)
    expected = torch.zeros_like(q)
    expected[2] = kv[0, 1, [0, 0, 1, 1]]
    torch.testing.assert_close(output, expected)


@every_real_device
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["unpadded", "varlen"])
@pytest.mark.parametrize(
    ("queries", "keys"), [([0, 2, 4], [0, 3, 6]), ([0, 2, 3, 3, 5], [0, 3, 7, 8, 11])]
)
def test_flash_attention_equals_a_softmax(flash_attn, device, causal, name, queries, keys):
    q = torch.randn(queries[-1], 2, 8, device=device, requires_grad=True)
    kv = torch.randn(keys[-1], 2, 2, 8, device=device, requires_grad=True)
    parts = []
    for rows, columns in zip(pairwise(queries), pairwise(keys)):
        k, v = kv[slice(*columns)].unbind(1)
        logits = torch.einsum("qhd,khd->hqk", q[slice(*rows)], k) / 8**0.5
        shift = logits.shape[2] - logits.shape[1] if name == "varlen" else 0
        is_hidden = torch.ones_like(logits).triu(shift + 1).bool() & causal
        weights = logits.masked_fill(is_hidden, -torch.inf).softmax(2)
        parts.append(torch.einsum("hqk,khd->qhd", weights, v))
    boundaries = [torch.tensor(each, device=device).int() for each in (queries, keys)]
    longest = [int(each.diff().max()) for each in boundaries]
    attend = getattr(flash_attn.flash_attn_interface, f"flash_attn_{name}_kvpacked_func")
    actual, expected = attend(q, kv, *boundaries, *longest, 0.0, causal=causal), torch.cat(parts)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(expected)
    assert_gradients_match(torch.autograd.grad(actual, (q, kv), grad), expected, (q, kv), grad)


def test_flash_attns_padding_and_self_attention(flash_attn):
    qkv, mask = (
        torch.randn(2, 3, 3, 1, 4),
        torch.tensor([[True, False, False], [True, False, True]]),
    )
    tokens, indices, boundaries, longest = flash_attn.bert_padding.unpad_input(qkv, mask)
    assert (indices.tolist(), boundaries.tolist(), longest) == ([0, 3, 5], [0, 1, 3], 2)
    output = flash_attn.flash_attn_varlen_qkvpacked_func(tokens, boundaries, max_seqlen=longest)
    padded = flash_attn.bert_padding.pad_input(output, indices, 2, 3)
    assert not padded[~mask].any()
    torch.testing.assert_close(padded[0, 0], qkv[0, 0, 2])  # A lone token gets its own value.
    with pytest.raises(MissingKernel, match="FlashMHA"):
        flash_attn.flash_attention.FlashMHA(8, 2)
