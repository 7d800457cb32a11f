"""spconv's rulebooks: the fields of `indice_dict`'s entries, and `ops` and `functional`."""

import itertools
import pickle

import pytest
import torch
from scenes import on_the_cpu, scattered, with_gradients
from support import every_real_backend, every_real_device

from cvops.compat import spconv
from cvops.compat.spconv import functional, ops
from cvops.compat.spconv._rulebooks import ImplicitGemmIndiceData, IndiceData
from cvops.testing import assert_matches

NATIVE, KERNEL = spconv.ConvAlgo.Native, [3, 1, 3]
every_kind = pytest.mark.parametrize(
    "kind", ["SparseConv3d", "SubMConv3d", "SparseConvTranspose3d"]
)


def layer_of(kind, x):
    layer = getattr(spconv, kind)(3, 4, KERNEL, 2, [1, 0, 1], [1, 1, 2], bias=False, indice_key="a")
    return layer.to(x.features)


def search(function, layer, x):
    sizes = layer.kernel_size, layer.stride, layer.padding, layer.dilation, [0] * 3
    return function(x.indices, 2, x.spatial_shape, NATIVE, *sizes, layer.subm, layer.transposed)


@every_real_backend
@every_kind
def test_an_entry_lists_the_pairs_of_the_definition(tensor, kind):
    x = scattered(tensor, spconv, share=0.1)
    y = layer_of(kind, x)(x)
    entry = y.indice_dict["a"]
    assert isinstance(entry, IndiceData) and isinstance(entry, ImplicitGemmIndiceData)
    assert entry.indices is x.indices and entry.out_indices is y.indices
    assert (entry.spatial_shape, entry.out_spatial_shape) == (x.spatial_shape, y.spatial_shape)
    assert (entry.ksize, entry.is_subm) == (KERNEL, kind == "SubMConv3d")
    assert entry.indice_pairs.shape == (2, 9, len(x.indices))
    stride, padding, dilation = (
        torch.tensor([first, *sizes])
        for first, sizes in ((1, entry.stride), (0, entry.padding), (0, entry.dilation))
    )
    inputs, outputs = x.indices.cpu()[:, None], y.indices.cpu()[None]
    fine, coarse = (outputs, inputs) if "Transpose" in kind else (inputs, outputs)
    for tap, offset in enumerate(itertools.product(*map(range, KERNEL))):
        reached = coarse * stride - padding + torch.tensor([0, *offset]) * dilation
        expected = (fine == reached).all(2).nonzero().tolist()
        listed = entry.indice_pairs[:, tap].T.tolist()
        assert sorted(listed[: len(expected)]) == expected
        assert all(pair == [-1, -1] for pair in listed[len(expected) :])
        is_counted = not entry.is_subm or tap < 4
        assert entry.indice_pair_num[tap] == len(expected) * is_counted
        forward, backward = entry.pair_fwd[tap].tolist(), entry.pair_bwd[tap].tolist()
        assert sorted([i, o] for o, i in enumerate(forward) if i >= 0) == expected
        assert [[i, o] for i, o in enumerate(backward) if o >= 0] == expected
        bits = entry.pair_mask_fwd_splits[0][:, 0] >> tap & 1
        assert bits.tolist() == [int(i >= 0) for i in forward]


@every_real_backend
@every_kind
@pytest.mark.parametrize("repeats", [0, 3])
def test_the_functions_compute_what_the_layers_do(tensor, kind, repeats):
    x = scattered(tensor, spconv, dtype=torch.float64)
    x.indices[:repeats] = x.indices[-1]
    layer = layer_of(kind, x)
    y, operands = layer(x), (x.features, layer.weight)
    rows, expected = len(y.indices), with_gradients(y.features, *operands)
    grad = y.features.detach().cos()

    indices, *lists = search(ops.get_indice_pairs, layer, x)
    assert torch.equal(indices, y.indices)
    convolve = functional.indice_subm_conv if layer.subm else functional.indice_conv
    result = convolve(*operands, *lists, rows, NATIVE)
    torch.testing.assert_close(with_gradients(result, *operands), expected)
    result = ops.indice_conv(*operands, *lists, rows, False, layer.subm)
    gradients = ops.indice_conv_backward(*operands, grad, *lists, False, layer.subm)
    torch.testing.assert_close([result, *gradients], expected)

    _, _, *tables, masks = search(ops.get_indice_pairs_implicit_gemm, layer, x)
    result = functional.implicit_gemm(*operands, *tables, rows, masks, True, layer.subm)
    torch.testing.assert_close(with_gradients(result, *operands), expected)
    if not repeats:
        result, *state = ops.implicit_gemm(*operands, *tables[::2], rows, masks, True, layer.subm)
        rest = state[0], masks, state[1], layer.subm
        gradients = ops.implicit_gemm_backward(*operands, grad, *tables, *rest)
        torch.testing.assert_close([result, *gradients], expected)


def test_the_inverse_function_computes_what_the_layer_does():
    x = scattered(on_the_cpu, spconv)
    y, inverse = layer_of("SparseConv3d", x)(x), spconv.SparseInverseConv3d(4, 2, KERNEL, "a")
    entry = y.indice_dict["a"]
    lists = entry.indice_pairs, entry.indice_pair_num, len(x.indices)
    result = functional.indice_inverse_conv(
        y.features, inverse.weight, *lists, NATIVE, None, inverse.bias
    )
    assert_matches(result, inverse(y).features)


@every_real_backend
@pytest.mark.parametrize("repeats", [0, 3])
def test_the_pooling_functions_compute_what_the_layers_do(tensor, repeats):
    x = scattered(tensor, spconv, dtype=torch.float64)
    x.indices[:repeats] = x.indices[-1]
    y, z = spconv.SparseMaxPool3d(3, 2, indice_key="a")(x), spconv.SparseAvgPool3d(3, 2)(x)
    entry, rows, features = y.indice_dict["a"], len(y.indices), x.features
    lists, tables = (entry.indice_pairs, entry.indice_pair_num), (entry.pair_fwd, entry.pair_bwd)
    maxima, means = (with_gradients(each.features, features) for each in (y, z))
    for result, expected in (
        (functional.indice_maxpool(features, *lists, rows), maxima),
        (functional.indice_maxpool_implicit_gemm(features, *tables, rows), maxima),
        (functional.indice_avgpool_implicit_gemm(features, *tables, rows, True), means),
    ):
        torch.testing.assert_close(with_gradients(result, features), expected)
    if repeats:
        return
    result = ops.indice_maxpool(features, *lists, rows)
    gradient = ops.indice_maxpool_backward(features, result, result.cos(), *lists)
    torch.testing.assert_close([result, gradient], maxima)
    result = ops.indice_maxpool_implicit_gemm(features, tables[0], rows)
    gradient = ops.indice_maxpool_implicit_gemm_backward(features, result, result.cos(), tables[1])
    torch.testing.assert_close([result, gradient], maxima)
    result, counts = ops.indice_avgpool_implicit_gemm(features, tables[0], rows, True)
    gradient = ops.indice_avgpool_implicit_gemm_backward(result.cos(), tables[1], counts)
    torch.testing.assert_close([result, gradient], means)


def test_an_entry_made_by_hand_serves_an_inverse_layer():
    x = scattered(on_the_cpu, spconv)
    x.batch_size = 3  # which the indices do not reveal
    y, inverse = layer_of("SparseConv3d", x)(x), spconv.SparseInverseConv3d(4, 2, KERNEL, "a")
    old, expected = y.indice_dict["a"], inverse(y).dense()
    sites, shapes = (old.out_indices, old.indices), (old.spatial_shape, old.out_spatial_shape)
    rest = *shapes, False, NATIVE, old.ksize, old.stride, old.dilation, old.padding
    for entry in (
        IndiceData(*sites, old.indice_pairs, old.indice_pair_num, *rest),
        ImplicitGemmIndiceData(*sites, old.pair_fwd, old.pair_bwd, [], [], [], [], [], *rest),
    ):
        y.indice_dict = {"a": pickle.loads(pickle.dumps(entry))}
        assert torch.equal(inverse(y).dense(), expected)


def test_a_bound_on_the_outputs_drops_none():
    x = scattered(on_the_cpu, spconv)
    with pytest.raises(ValueError, match="expected at most num_out_act_bound=3"):
        search(lambda *args: ops.get_indice_pairs(*args, 3), layer_of("SparseConv3d", x), x)


def test_the_rows_of_each_scene():
    rows, counts = ops.global_pool_rearrange(torch.tensor([[2, 0], [0, 5], [2, 1]]), 3)
    assert [each[:n].tolist() for each, n in zip(rows, counts)] == [[1], [], [0, 2]]


@every_real_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_hash_table_is_a_dictionary(device, dtype):
    table, expected = spconv.hash.HashTable(torch.device(device), dtype, torch.float32), {}
    queries = torch.arange(-30, 30, dtype=dtype, device=device)
    assert table.query(queries)[1].all()
    for _ in range(3):
        keys, values = torch.randint(-20, 20, (15,), dtype=dtype), torch.rand(15)
        table.insert(keys.to(device), values.to(device))
        for key, value in zip(keys.tolist(), values.tolist()):
            expected.setdefault(key, value)
    is_absent = table.insert_exist_keys(queries[::2], torch.full((30,), 7.0, device=device))
    assert is_absent.tolist() == [key not in expected for key in range(-30, 30, 2)]
    expected = {key: value if key % 2 else 7 for key, value in expected.items()}
    values, is_absent = table.query(queries, torch.full((60,), -1.0, device=device))
    assert values.tolist() == [expected.get(key, -1) for key in range(-30, 30)]
    assert torch.equal(is_absent, values == -1)
    assert table.assign_arange_().item() == len(expected)
    keys, values, _ = table.items()
    assert (keys.tolist(), values.tolist()) == (sorted(expected), list(range(len(expected))))
