"""`SparseConvTensor.to` and `repr`."""

import pytest
import torch
from scenes import afresh, either_form, on_the_cpu, ops_run, scattered

import cvops
from cvops.compat import spconv
from cvops.testing import assert_matches, requires_device

# A copy on the CPU takes the same path as a move, so that path is tested without a GPU too.
every_move = pytest.mark.parametrize(
    ("source", "target"),
    [
        ("cpu", "cpu"),
        pytest.param("cpu", "cuda", marks=requires_device("cuda")),
        pytest.param("cuda", "cpu", marks=requires_device("cuda")),
    ],
)


def halves_of_a_unet(form):
    down = form.SparseSequential(
        form.SubMConv3d(3, 4, 3, indice_key="fine"),
        form.SparseConv3d(4, 4, 3, 2, 1, indice_key="down"),
        form.SubMConv3d(4, 4, 3, indice_key="coarse"),
    )
    up = form.SparseSequential(
        form.SubMConv3d(4, 4, 3, indice_key="coarse"),
        form.SparseInverseConv3d(4, 4, 3, "down"),
        form.SubMConv3d(4, 2, 3, indice_key="fine"),
    )
    return down, up


@either_form
def test_repr(form):
    x = form.SparseConvTensor(torch.ones(1, 3), torch.tensor([[1, 2, 3]]), (4, 5), 2)
    start = "SparseConvTensor(features=(1, 3), spatial_shape=[4, 5], batch_size=2, "
    assert repr(x) == start + "dtype=torch.float32, device='cpu')"
    assert repr(x.to("meta", torch.float16)) == start + "dtype=torch.float16, device='meta')"
    y = form.SubMConv2d(3, 3, 3, indice_key="a")(x)
    assert repr(y).endswith("requires_grad=True, indice_keys=['a'])")


@either_form
@pytest.mark.parametrize(
    ("args", "keywords"),
    [
        ([torch.float64], {}),
        (["cpu", torch.float64], {}),
        ([torch.zeros(1, dtype=torch.float64)], {}),
        ([], {"dtype": torch.float64, "non_blocking": True}),
    ],
)
def test_a_dtype_is_for_the_features_only(form, args, keywords):
    x = scattered(on_the_cpu, form)
    y = x.to(*args, **keywords)
    assert type(y) is type(x) and y.indices is x.indices
    assert (x.features.dtype, y.features.dtype) == (torch.float32, torch.float64)
    (gradient,) = torch.autograd.grad(y.features.square().sum(), x.features)
    assert_matches(gradient, 2 * x.features.detach())


def test_it_copies_only_if_it_must_or_is_asked_to():
    x = scattered(on_the_cpu)
    assert x.to("cpu") is x and x.to(torch.float32, True) is x
    for y in x.to("cpu", copy=True), x.to(torch.float32, False, True):
        assert y.features.data_ptr() != x.features.data_ptr()
        assert y.indices.data_ptr() != x.indices.data_ptr()
        assert torch.equal(y.dense(), x.dense())


@either_form
@every_move
@pytest.mark.parametrize("repeats", [0, 5])
def test_a_network_may_be_split_between_devices(form, source, target, repeats):
    (down, up), x = halves_of_a_unet(form), scattered(on_the_cpu, form)
    x.indices[:repeats] = x.indices[-1]
    expected = up(down(x)).features
    middle = down.to(source)(x.to(source)).to(target, copy=True)
    up.to(target)
    assert not {"sparse_neighbour_map", "sparse_site_map"} & set(ops_run(lambda: up(middle)))
    result = up(middle)
    assert torch.equal(result.indices.cpu(), x.indices)
    assert_matches(result.features.cpu(), expected)


@either_form
def test_every_tensor_moves_and_the_input_keeps_its_own(form):
    down, up = halves_of_a_unet(form)
    x = down(scattered(on_the_cpu, form))
    expected = up(x).features  # which also fills the rulebooks' caches
    y = x.to("meta")
    assert list(y.indice_dict) == ["fine", "down", "coarse"]
    for pairs in y.indice_dict.values():
        tensors = pairs.table, pairs.inputs.indices, pairs.outputs.indices, pairs.snapshot
        assert all(each.is_meta for each in tensors)
    assert torch.equal(up(x).features, expected)
    up.to("meta")
    # As on a GPU, the host cannot compare these indices, so reuse rests on their identity.
    assert y.indice_dict["coarse"].may_serve(
        y.indice_dict["coarse"].outputs._replace(indices=y.indices)
    )
    assert up(y).features.shape == expected.shape


def test_spconvs_voxel_count_moves_too():
    x = scattered(on_the_cpu, spconv)
    x.voxel_num = torch.tensor([len(x.indices)])
    y = x.to("meta", torch.float16)
    assert y.voxel_num.is_meta and y.voxel_num.dtype == torch.int64 and x.voxel_num.is_cpu


@every_move
def test_a_move_does_not_hide_an_edit_of_the_indices(source, target):
    layer = cvops.SubMConv3d(3, 3, 3, indice_key="a")
    x = layer.to(source)(scattered(on_the_cpu).to(source))
    x.indices[:, 3] = 6 - x.indices[:, 3]
    stale = x.to("meta").indice_dict["a"]
    assert not stale.may_serve(stale.outputs)
    y = x.to(target, copy=True)
    assert_matches(layer.to(target)(y).features, layer(afresh(y)).features)
