"""Convolution onto given sites, and the searches among sites that lie in no grid."""

import copy
import pickle
from random import Random

import pytest
import torch
import torch.nn.functional as F
from scenes import at, either_form, ops_run, scattered, with_gradients
from support import every_real_backend

from cvops import SparseConvOnto, SparseConvTensor
from cvops.ops.sparse._given_sites import sparse_distinct, sparse_lookup
from cvops.testing import requires_device


def drawn(tensor, rows, shape, channels):
    """Returns a sparse tensor whose rows often share a site."""
    indices = tensor(torch.rand(rows, 1 + len(shape)) * torch.tensor([2, *shape]), torch.int32)
    features = tensor(torch.randn(rows, channels), torch.float64).requires_grad_()
    return SparseConvTensor(features, indices, shape, 2)


def by_dense(layer, x, target):
    # Zeros beyond the far edges let the dense result cover a target's grid of any size.
    grid, axes = F.pad(x.dense(), (0, 24) * layer.ndim), range(layer.ndim)
    options = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
    if not layer.transposed:
        weight = layer.weight.permute(-1, -2, *axes)
        return at(getattr(F, f"conv{layer.ndim}d")(grid, weight, layer.bias, **options), target)
    weight = layer.weight.unflatten(-1, (layer.groups, -1)).permute(-2, -3, -1, *axes).flatten(0, 1)
    convolve = getattr(F, f"conv_transpose{layer.ndim}d")
    return at(convolve(grid, weight, layer.bias, **options), target)


@every_real_backend
@pytest.mark.parametrize("seed", range(12))
def test_it_is_a_dense_convolution_at_the_targets(tensor, seed):
    random, axes = Random(seed), (1, 2, 2, 3)[seed % 4]
    torch.manual_seed(seed)

    def sizes(lowest, highest):
        return [random.randint(lowest, highest) for _ in range(axes)]

    options = sizes(1, 3), sizes(1, 2), sizes(0, 2), sizes(1, 2), random.choice([1, 2, 4])
    x, target = drawn(tensor, 50, sizes(2, 7), 4), drawn(tensor, 70, sizes(2, 8), 0)
    layer = SparseConvOnto(axes, 4, 8, *options, transposed=seed % 3 == 0).to(x.features)
    inputs, result = (x.features, *layer.parameters()), layer(x, target)
    assert result.indices is target.indices and result.spatial_shape == target.spatial_shape
    expected = with_gradients(by_dense(layer, x, target), *inputs)
    torch.testing.assert_close(with_gradients(result.features, *inputs), expected)


@every_real_backend
@either_form
def test_the_result_keeps_the_targets_rulebooks(tensor, form):
    x = scattered(tensor, form)
    after = form.SubMConv3d(3, 3, 3, indice_key="target").to(x.features)
    target = after(scattered(tensor, form))
    result = SparseConvOnto(3, 3, 3, 3, padding=1).to(x.features)(x, target)
    assert type(result) is form.SparseConvTensor
    assert "sparse_neighbour_map" not in ops_run(lambda: after(result))


@every_real_backend
def test_a_side_may_be_empty(tensor):
    some, none = drawn(tensor, 5, [4], 2), drawn(tensor, 0, [4], 2)
    layer = SparseConvOnto(1, 2, 3, 3).to(some.features)
    assert torch.equal(layer(none, some).features, layer.bias.expand(5, 3))
    layer(some, none).features.sum().backward()
    assert not layer.weight.grad.any() and not some.features.grad.any()


@every_real_backend
@pytest.mark.parametrize("is_input", [True, False])
def test_a_site_out_of_range(tensor, is_input):
    x, target = drawn(tensor, 9, [4], 2), drawn(tensor, 3, [4], 2)
    layer = SparseConvOnto(1, 2, 3, 3).to(x.features)
    assert layer(x, target).features.isfinite().all()
    (x if is_input else target).indices[1, 1] = 4
    if x.features.is_cpu:
        with pytest.raises(ValueError, match=r"4\] in row 1"):
            layer(x, target)
    else:
        assert layer(x, target).features.isnan().all(1).tolist() == [is_input, True, is_input]


def test_bad_arguments():
    x = SparseConvTensor(torch.ones(1, 2), torch.zeros(1, 2).int(), [4], 1)
    with pytest.raises(ValueError, match="target has batch_size 2; expected the input's, 1"):
        SparseConvOnto(1, 2, 2, 3)(x, SparseConvTensor(x.features, x.indices, [4], 2))
    with pytest.raises(ValueError, match="groups is 2; expected a positive divisor of out_chan"):
        SparseConvOnto(1, 2, 3, 3, groups=2)


def test_it_is_copied_and_compiled_whole():
    layer, like = SparseConvOnto(2, 3, 4, 3, 2, 1).double(), lambda x, dtype: x.to(dtype)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(layer)))

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def compiled(features, indices, wanted):
        target = SparseConvTensor(features, wanted, [4, 4], 2)
        return twin(SparseConvTensor(features, indices, [8, 8], 2), target).features

    for rows in 20, 31:
        x, target = drawn(like, rows, [8, 8], 3), drawn(like, rows - 9, [4, 4], 0)
        result = compiled(x.features, x.indices, target.indices)
        torch.testing.assert_close(result, layer(x, target).features)


@requires_device("cuda")
def test_on_cuda_it_does_not_synchronise():
    x, target = (drawn(lambda x, dtype: x.to("cuda", dtype), n, [9, 9], 32) for n in (90, 70))
    layer = SparseConvOnto(2, 32, 32, 3, padding=1).to(x.features)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert "sparse_map_between" in ops_run(lambda: layer(x, target).features.sum().backward())
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_real_backend
@pytest.mark.parametrize("centre", [0, 2**31 - 4, 4 - 2**31])
def test_lookup_agrees_with_a_dictionary(tensor, centre):
    sites, queries = (torch.randint(-4, 4, (rows, 3)) + centre for rows in (300, 90))
    sites[:9] = -1 - sites[:9]  # A sum that wrapped around int32 would find these.
    offsets = torch.randint(-2, 3, (7, 3))
    rows = {tuple(site): row for row, site in reversed(list(enumerate(sites.tolist())))}
    expected = [[rows.get(tuple(x), -1) for x in (query + offsets).tolist()] for query in queries]
    table = sparse_lookup(*(tensor(x, torch.int32) for x in (sites, queries, offsets)))
    assert table.tolist() == expected


@every_real_backend
def test_distinct_sites_are_numbered_as_they_first_appear(tensor):
    sites = tensor(torch.tensor([[1, 5], [0, -1], [1, 3], [0, -3], [0, -4]]), torch.int32)
    results = sparse_distinct(sites, tensor(torch.tensor([1, 3]), torch.int32))
    assert [x.tolist() for x in results] == [
        [[1, 3], [0, -3], [0, -6], [1, 3], [1, 3]],
        [0, 1, 4, 0, 0],
        [0, 1, 0, 1, 2],
        [3],
    ]
