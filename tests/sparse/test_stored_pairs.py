"""Pairs that a layer reuses are those of its input as it is now."""

import copy
import pickle

import pytest
import torch
from scenes import afresh, either_form, on_the_cpu, ops_run, scattered
from support import every_real_backend, needs_torch

import cvops
from cvops.compat import spconv
from cvops.testing import assert_matches, requires_device


def flip_a_copy(x):
    x.indices = torch.cat([x.indices[:, :3], 6 - x.indices[:, 3:]], 1)


def flip_in_place(x):
    x.indices[:, 3] = 6 - x.indices[:, 3]


def flip_unseen(x):
    """The version counter misses this, as it does NumPy's and CuPy's writes."""
    x.indices.data[:, 3] = 6 - x.indices[:, 3]


def shuffle(x):
    order = torch.randperm(len(x.indices))
    x.features, x.indices = x.features[order], x.indices[order]


every_edit = pytest.mark.parametrize("edit", [flip_a_copy, flip_in_place, flip_unseen, shuffle])


@every_real_backend
@either_form
@every_edit
@pytest.mark.parametrize("key", [None, "level"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_later_layer_follows_edited_indices(tensor, device, form, edit, key, mode):
    layer = form.SubMConv3d(3, 3, 3, indice_key=key).to(device)
    with mode():
        y = layer(layer(scattered(tensor, form)))
        edit(y)
        result = layer(y).features
        is_unseen = edit is flip_unseen or (edit is flip_in_place and y.indices.is_inference())
        if key and is_unseen and device != "cpu":
            assert result.isnan().all()
        else:
            assert_matches(result, layer(afresh(y)).features)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("key", [None, "level"])
def test_a_copy_of_an_edited_tensor(duplicate, key):
    layer = cvops.SubMConv3d(3, 3, 3, indice_key=key).requires_grad_(False)
    x = scattered(on_the_cpu)
    flip_in_place(y := layer(x.replace_feature(x.features.detach())))
    assert_matches(layer(duplicate(y)).features, layer(afresh(y)).features)


@every_real_backend
@either_form
@every_edit
def test_an_input_keeps_nothing_of_its_last_pass(tensor, device, form, edit):
    net = form.SparseSequential(
        form.SubMConv3d(3, 4, 3, indice_key="fine"),
        form.SparseConv3d(4, 4, 3, 2, 1, indice_key="down"),
        form.SparseInverseConv3d(4, 4, 3, "down"),
        form.SubMConv3d(4, 2, 3, indice_key="fine"),
    ).to(device)
    x = scattered(tensor, form)
    attributes = set(vars(x))
    assert ops_run(lambda: net(x)).count("sparse_neighbour_map") == 1
    assert set(vars(x)) == attributes and not x.indice_dict
    edit(x)
    assert_matches(net(x).dense(), net(afresh(x)).dense())


@every_real_backend
@either_form
def test_an_inverse_layer_needs_its_partners_rows(tensor, device, form):
    down = form.SparseConv3d(3, 4, 3, 2, 1, indice_key="a").to(device)
    up = form.SparseInverseConv3d(4, 2, 3, "a").to(device)
    y = down(scattered(tensor, form))
    expected = up(y).features
    y.indices = y.indices.long()
    assert_matches(up(y).features, expected)
    shuffle(y)
    if device != "cpu":
        assert up(y).features.isnan().all()
        return
    with pytest.raises(ValueError, match="indice_key 'a' has the pairs of other sites"):
        up(y)


@every_real_backend
def test_indices_may_be_edited_before_the_backward_pass(tensor, device):
    layer, x = cvops.SubMConv3d(3, 3, 3, indice_key="a").to(device), scattered(tensor)
    loss = layer(layer(x)).features.sin().sum()
    expected = torch.autograd.grad(loss, x.features, retain_graph=True)[0]
    flip_in_place(x)
    assert_matches(torch.autograd.grad(loss, x.features)[0], expected)


@needs_torch("2.8", "the compiler cannot make a sparse tensor")
def test_a_compiled_block_gives_nan_for_a_key_on_edited_indices(fresh_compiler):
    layer = cvops.SubMConv3d(3, 3, 3, indice_key="a")

    def block(features, indices, shift):
        y = layer(cvops.SparseConvTensor(features, indices.clone(), [5, 6, 8], 2))
        y.indices[0, 3] += shift
        return layer(y).features

    x, compiled = scattered(on_the_cpu), torch.compile(block, fullgraph=True, backend="aot_eager")
    inputs = x.features, x.indices
    assert_matches(compiled(*inputs, torch.tensor(0)), block(*inputs, torch.tensor(0)))
    assert compiled(*inputs, torch.tensor(1)).isnan().all()


def test_an_inverse_layer_finds_pairs_again_that_were_pickled_with_no_snapshot():
    down, up = (
        cvops.SparseConv3d(3, 4, 3, 2, indice_key="a"),
        cvops.SparseInverseConv3d(4, 2, 3, "a"),
    )
    y = down(scattered(on_the_cpu))
    expected = up(y).features
    del y.indice_dict["a"].snapshot
    assert_matches(up(y).features, expected)


def test_layers_with_no_key_share_pairs_on_the_cpu():
    layer = cvops.SubMConv3d(3, 3, 3)
    y = layer(scattered(on_the_cpu))
    assert ops_run(lambda: layer(y)) == ["sparse_conv_on_sites"] and not y.indice_dict


@either_form
def test_a_key_with_another_geometry_or_count_is_refused(form):
    y = form.SubMConv3d(3, 3, (1, 3, 3), indice_key="a")(scattered(on_the_cpu, form))
    for kernel, dilation in (3, 1), ((3, 1, 3), 1), ((1, 1, 3), 1), ((1, 3, 3), 2):
        with pytest.raises(ValueError, match="indice_key 'a' has the pairs of Geometry"):
            form.SubMConv3d(3, 3, kernel, dilation=dilation, indice_key="a")(y)
    with pytest.raises(ValueError, match="a key of this layer's own"):
        form.SparseConv3d(3, 3, (1, 3, 3), indice_key="a")(y)
    z = form.SparseConv3d(3, 3, 3, 2, 1, indice_key="b")(y)
    with pytest.raises(ValueError, match="indice_key 'b' has the pairs of Geometry"):
        form.SparseConv3d(3, 3, 3, 1, 1, indice_key="b")(z)
    y.features, y.indices = y.features[1:], y.indices[1:]
    with pytest.raises(ValueError, match=f"sites in .*; got {len(y.indices)} in"):
        form.SubMConv3d(3, 3, (1, 3, 3), indice_key="a")(y)


def on_the_gpu(values, dtype):
    return values.to("cuda", dtype)


@requires_device("cuda")
@pytest.mark.parametrize("is_warmed_by_a_layer", [False, True])
def test_a_cuda_graph_follows_new_indices(is_warmed_by_a_layer):
    """Its second replay also has rows that share a site, of which the capture knew nothing."""
    layer = spconv.SubMConv3d(40, 40, 3, indice_key="a").cuda()
    x = scattered(on_the_gpu, spconv, channels=40)
    x = layer(x) if is_warmed_by_a_layer else x
    features = x.features.detach()

    def step(x):
        leaf = features.clone().requires_grad_()
        y = layer(layer(x.replace_feature(leaf))).dense()
        return y.detach(), torch.autograd.grad(y.sin().sum(), leaf)[0]

    layer.requires_grad_(False)
    step(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(x)
    for rows in torch.randperm(len(features)), torch.randint(50, (len(features),)):
        x.indices.copy_(x.indices[rows])
        graph.replay()
        for found, expected in zip(results, step(afresh(x))):
            assert_matches(found, expected)


@requires_device("cuda")
def test_submanifold_layers_never_synchronise_on_cuda():
    net = cvops.SparseSequential(
        *(cvops.SubMConv3d(40, 40, 3, indice_key=key) for key in ("a", "a", None, None))
    ).cuda()
    x = scattered(on_the_gpu, channels=40)
    net(x)
    with torch.profiler.profile() as profile:
        (net(x) + x).dense().sum().backward()
    names = [event.name for event in profile.events()]
    assert "cudaStreamSynchronize" not in names and any("Launch" in name for name in names)
