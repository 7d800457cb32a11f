"""Rows that share a site, as when two scenes are laid over each other. None of them is lost."""

import pytest
import torch
from scenes import either_form, scattered, summing, with_gradients
from support import assert_all_match, every_real_backend

import cvops
from cvops import sparse_functional, sparse_ops
from cvops.compat import spconv


def overlaid(tensor, dtype=torch.float64, channels=3):
    """A tensor with repeated sites; the same with one row a site; and each row's place in that."""
    alone = scattered(tensor, dtype=dtype, channels=channels)
    count = len(alone.indices)
    places = torch.cat([torch.arange(count), torch.randint(count // 2, (count,))])
    places = tensor(places, torch.int64)
    features = tensor(torch.randn(len(places), channels), dtype).requires_grad_()
    x = cvops.SparseConvTensor(features, alone.indices[places], alone.spatial_shape, 2)
    return x, alone, places


def summed(x, alone, places):
    return alone.replace_feature(torch.zeros_like(alone.features).index_add(0, places, x.features))


@every_real_backend
def test_a_small_case(tensor):
    indices = tensor([[0, 1], [0, 0], [0, 1]], torch.int32)
    x = spconv.SparseConvTensor(tensor([[1], [10], [100]]), indices, [3], 1)
    assert summing(spconv.SubMConv1d, x.features)(x).features.flatten().tolist() == [11, 11, 110]
    assert summing(spconv.SparseConv1d, x.features)(x).features.tolist() == [[111]]
    assert x.dense().tolist() == [[[10, 101, 0]]]
    assert cvops.scatter_nd(indices.long(), x.features, (1, 3, 1)).flatten().tolist() == [
        10,
        101,
        0,
    ]


@every_real_backend
@pytest.mark.parametrize("kernel", [3, (2, 3, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_row_has_its_sites_neighbours_and_its_own_centre(tensor, kernel, dtype):
    x, alone, places = overlaid(tensor, dtype, 40)
    layer = cvops.SubMConv3d(40, 33, kernel).to(x.features)
    owners = x.features[: len(alone.features)]
    centre = layer.weight[tuple(k // 2 for k in layer.kernel_size)]
    expected = layer(alone.replace_feature(owners)).features[places]
    expected = expected + (x.features - owners[places]) @ centre
    inputs = x.features, layer.weight, layer.bias
    assert_all_match(with_gradients(layer(x).features, *inputs), with_gradients(expected, *inputs))


@every_real_backend
@pytest.mark.parametrize("kind", [cvops.SparseConv3d, cvops.SparseConvTranspose3d])
def test_strided_layers_add_them_and_the_inverse_gives_each_the_result(tensor, kind):
    x, alone, places = overlaid(tensor)
    down = kind(3, 4, 3, 2, 1, indice_key="a").to(x.features)
    up = cvops.SparseInverseConv3d(4, 2, 3, "a").to(x.features)
    expected = up(down(summed(x, alone, places))).features[places]
    inputs = x.features, *down.parameters(), *up.parameters()
    found = up(down(x)).features
    assert_all_match(with_gradients(found, *inputs), with_gradients(expected, *inputs))


@every_real_backend
@pytest.mark.parametrize("subm", [False, True])
def test_pooling_sees_every_row(tensor, subm):
    x, alone, places = overlaid(tensor)
    pool = cvops.sparse_pool.SparseMaxPool(3, 3, 1 if subm else 2, 1, subm=subm)
    rows = places[:, None].expand(-1, 3)
    maxima = alone.features.detach().scatter_reduce(0, rows, x.features, "amax", include_self=False)
    expected = pool(alone.replace_feature(maxima)).features[places if subm else slice(None)]
    found = pool(x).features
    assert_all_match(with_gradients(found, x.features), with_gradients(expected, x.features))


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_long_padding_is_added_in_a_wider_dtype(tensor, dtype):
    features = tensor(torch.full((4096, 3), 0.25), dtype).requires_grad_()
    indices = tensor([[0, 0]] * 4095 + [[0, 1]], torch.int32)
    x = spconv.SparseConvTensor(features, indices, [2], 1)
    torch.testing.assert_close(x.dense()[0, 0], tensor([4095 / 4, 0.25], dtype))
    layer = spconv.SubMConv1d(3, 1, 3, bias=False).to(features)
    torch.nn.init.ones_(layer.weight)
    (gradient,) = torch.autograd.grad(layer(x).features.sum(), features)
    torch.testing.assert_close(gradient[[0, 1, -1], 0], tensor([2, 1, 4096], dtype))


@every_real_backend
def test_the_lists_of_pairs_have_every_row(tensor):
    x, _, _ = overlaid(tensor)
    grid, count = (x.indices, 2, x.spatial_shape, 3), len(x.indices)
    same = cvops.SubMConv3d(3, 4, 3, bias=False).to(x.features)
    down = cvops.SparseConv3d(3, 4, 3, 2, bias=False, indice_key="a").to(x.features)
    up = cvops.SparseInverseConv3d(4, 2, 3, "a", False).to(x.features)
    _, *neighbours = sparse_ops.get_indice_pairs(*grid, subm=True)
    sites, *pairs = sparse_ops.get_indice_pairs(*grid, 2)
    halved = sparse_functional.indice_conv(x.features, down.weight, *pairs, len(sites))
    for found, expected in [
        (sparse_functional.indice_subm_conv(x.features, same.weight, *neighbours, count), same(x)),
        (sparse_functional.indice_inverse_conv(halved, up.weight, *pairs, count), up(down(x))),
        (
            sparse_functional.indice_maxpool(x.features, *pairs, len(sites)),
            cvops.SparseMaxPool3d(3, 2)(x),
        ),
    ]:
        assert_all_match(
            with_gradients(found, x.features), with_gradients(expected.features, x.features)
        )
    with pytest.raises(ValueError, match="indice_pairs has a row beyond"):
        sparse_functional.indice_conv(x.features, down.weight, *pairs, len(sites) - 1)


@every_real_backend
@either_form
def test_tensors_are_added_site_by_site(tensor, form):
    x, y = scattered(tensor, form), scattered(tensor, form)
    inputs = x.features, y.features
    assert_all_match(
        with_gradients((x + y).dense(), *inputs), with_gradients(x.dense() + y.dense(), *inputs)
    )
    order = torch.randperm(len(x.indices))
    shuffled = form.SparseConvTensor(x.features[order], x.indices[order], x.spatial_shape, 2)
    assert torch.equal((x + shuffled).dense(), 2 * x.dense())
    twin = form.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, 2)
    assert torch.equal((x + twin).features, 2 * x.features)
    with pytest.raises(ValueError, match="expected the same grid"):
        x + scattered(tensor, form, (5, 6, 8))
