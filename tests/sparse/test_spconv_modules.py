"""spconv's tensor, its modules without kernels, its checkpoints, and tracing by torch.fx."""

import copy
import pickle

import pytest
import torch
from scenes import afresh, either_form, on_the_cpu, scattered, with_gradients
from support import every_real_backend
from torch import fx, nn

import cvops
from cvops.compat import spconv
from cvops.compat.spconv import _version_1
from cvops.compat.spconv.core import Activation
from cvops.testing import assert_matches

SETTINGS = "benchmark", "benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale"


def test_the_private_features_are_the_features():
    """TRELLIS makes a tensor of flat features, and then assigns the real ones."""
    x, layer = scattered(on_the_cpu, spconv), spconv.SubMConv3d(3, 4, 3)
    y = afresh(x)
    y._features = heads = torch.zeros(len(x.indices), 2, 5)
    assert y.features is heads and y._features is heads
    y._features = 2 * x.features
    assert torch.equal(layer(y).features, layer(x + x).features)


def test_the_six_settings_pass_to_results_and_not_back():
    x = scattered(on_the_cpu, spconv)
    assert [getattr(x, name) for name in SETTINGS if name != "_timer"] == [False, {}, *[None] * 3]
    for name in SETTINGS:
        setattr(x, name, name)
    for y in x.shadow_copy(), spconv.SparseConv3d(3, 3, 2)(x), x.to("meta"), copy.copy(x):
        assert tuple(getattr(y, name) for name in SETTINGS) == SETTINGS
        y.force_algo = None
    assert x.force_algo == "force_algo" and afresh(x).force_algo is None
    with pytest.raises(NotImplementedError, match=r"benchmark is True, .* torch\.profiler"):
        spconv.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2, benchmark=True)


@either_form
def test_a_result_shares_no_list_and_no_stray_attribute_with_its_input(form):
    x = scattered(on_the_cpu, form)
    x.cache = "for these features"
    y = x.replace_feature(-x.features)
    y.spatial_shape[0] += 1
    assert x.spatial_shape == [5, 6, 7] and not hasattr(y, "cache")
    x.spatial_shape = torch.tensor([5, 6, 7])
    assert x.replace_feature(x.features).spatial_shape == [5, 6, 7]


@either_form
def test_subclasses_survive_the_layers(form):
    class Bare(form.SparseConvTensor):
        pass

    class Measured(form.SparseConvTensor):
        def __init__(self, features, *args):
            super().__init__(features, *args)
            self.width = features.shape[1]

    class Labelled(form.SparseConvTensor):
        def __init__(self, features, indices, label):
            super().__init__(features, indices, [5, 6, 7], 2)
            self.label = label

    x = scattered(on_the_cpu, form)
    net = form.SparseSequential(form.SubMConv3d(3, 4, 3), nn.ReLU(), form.SparseConv3d(4, 5, 2, 2))
    sites = x.features, x.indices, [5, 6, 7], 2
    inputs = Bare(*sites), Measured(*sites), Labelled(x.features, x.indices, "room")
    results = [net(each) for each in inputs]
    assert [type(each) for each in results] == [Bare, Measured, Labelled]
    assert (results[1].width, results[2].label) == (5, "room")
    assert all(torch.equal(each.dense(), net(x).dense()) for each in results)


def test_selecting_rows_forgets_the_rulebooks_of_the_result_only():
    layer = spconv.SubMConv3d(3, 3, 3, indice_key="a")
    x = layer(scattered(on_the_cpu, spconv))
    y = x.select_by_index(x.features[:, 0] > 0)
    assert torch.equal(y.dense(), x.dense() * (x.dense()[:, :1] > 0)) and list(x.indice_dict) == [
        "a"
    ]
    assert torch.equal(layer(y).features, layer(afresh(y)).features)


def test_removing_duplicates_keeps_the_first_row():
    cells = torch.tensor([[0, 3], [0, 1], [0, 3], [0, 1]])
    x = spconv.SparseConvTensor(torch.arange(4.0)[:, None], cells, [4], 1)
    y = spconv.modules.RemoveDuplicate()(x)
    assert (y.indices[:, 1].tolist(), y.features[:, 0].tolist()) == ([1, 3], [1, 0])


# ---- Adding and joining


@every_real_backend
def test_sparse_add_is_the_dense_sum_at_the_union(tensor):
    terms = [scattered(tensor, spconv, share=share) for share in (0.2, 0.1, 0, 0.3)]
    result, expected = spconv.sparse_add(*terms), sum(x.dense() for x in terms)
    assert result.indices.tolist() == expected[:, 0].nonzero().tolist()
    leaves = [x.features for x in terms]
    torch.testing.assert_close(*(with_gradients(z, *leaves) for z in (result.dense(), expected)))


@every_real_backend
def test_a_sum_keeps_the_rulebooks_of_a_term_that_has_all_its_sites(tensor):
    x = scattered(tensor, spconv, share=0.05)
    row, column, both = (
        spconv.SparseConv3d(3, 3, kernel, 1, [k // 2 for k in kernel], indice_key=key).to(
            x.features
        )(x)
        for key, kernel in {"row": (1, 1, 3), "column": (1, 3, 1), "both": (1, 3, 3)}.items()
    )
    assert not spconv.sparse_add(row, column).indice_dict
    total = spconv.sparse_add(row, both, column)
    inverse = spconv.SparseInverseConv3d(3, 2, (1, 3, 3), "both").to(x.features)
    assert_matches(inverse(total).features, inverse(both.replace_feature(total.features)).features)


def test_sparse_add_refuses_what_does_not_fit():
    x = scattered(on_the_cpu, spconv)
    with pytest.raises(ValueError, match="expected the same grid"):
        spconv.sparse_add(x, scattered(on_the_cpu, spconv, (5, 6, 8)))
    with pytest.raises(ValueError, match=r"with \[3, 2\] channels"):
        spconv.sparse_add(x, scattered(on_the_cpu, spconv, channels=2))
    with pytest.raises(ValueError, match="AddTable: expected a list of sparse tensors"):
        spconv.AddTable()(x)


@pytest.mark.parametrize("other", ["same", "equal", "reversed", "different"])
def test_the_tables_merge_site_by_site(other):
    x = scattered(on_the_cpu, spconv)
    y = {
        "same": x.minus(),
        "equal": afresh(x),
        "reversed": x.select_by_index(torch.arange(len(x.indices)).flip(0)),
        "different": scattered(on_the_cpu, spconv),
    }[other]
    for layer in spconv.AddTable(), spconv.tables.AddTableMisaligned():
        assert_matches(layer([x, y, y]).dense(), x.dense() + 2 * y.dense())
    joined = spconv.JoinTable()([x, y.replace_feature(y.features[:, :2])])
    assert torch.equal(joined.dense(), torch.cat([x.dense(), y.dense()[:, :2]], 1))
    assert torch.equal(joined.indices, x.indices) == (other in ("same", "equal"))


def test_the_sparse_norm_is_torchs_on_the_features():
    x, ours, plain = scattered(on_the_cpu, spconv), spconv.SparseBatchNorm(3), nn.BatchNorm1d(3)
    net = spconv.SparseSequential(ours, spconv.SparseIdentity(), spconv.SparseReLU())
    assert torch.equal(net(x).features, plain(x.features).relu())
    assert torch.equal(ours(x.features), plain(x.features))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


# ---- The convolution's further options


@pytest.mark.parametrize("name", ["ReLU", "Sigmoid", "LeakyReLU"])
def test_an_assigned_activation_follows_the_residual(name):
    x, layer = scattered(on_the_cpu, spconv), spconv.SubMConv3d(3, 3, 3)
    plain = layer(x).features
    activation = getattr(nn, name)(*[0.25] * (name == "LeakyReLU"))
    layer.act_type, layer.act_alpha = getattr(Activation, name), 0.25
    for twin in layer, pickle.loads(pickle.dumps(layer)):
        assert_matches(twin(x, x).features, activation(plain + x.features))
    net = spconv.SparseSequential(layer, norm := nn.BatchNorm1d(3)).eval()
    norm.running_mean += 1
    with torch.no_grad():
        for model in net, net.fused():
            assert_matches(model(x).features, norm(activation(plain)))
    layer.act_type = Activation.None_
    assert torch.equal(layer(x).features, plain)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_int8_is_refused_by_name():
    x = scattered(on_the_cpu, spconv)
    x.features = torch.quantize_per_tensor(x.features.detach(), 0.1, 0, torch.qint8)
    layers = spconv.SubMConv3d(3, 3, 1), spconv.SparseAvgPool3d(2), spconv.SparseGlobalMaxPool()
    for layer in *layers, spconv.SparseSequential(spconv.SubMConv3d(3, 3, 3), nn.ReLU()).eval():
        with torch.no_grad(), pytest.raises(NotImplementedError, match="has no int8"):
            layer(x)
        layer(x.dequantize())


# ---- Checkpoints


@pytest.mark.parametrize("other", [cvops, _version_1], ids=["mmcv", "spconv 1"])
def test_the_other_layout_is_refused_even_if_its_shape_fits(other, tmp_path):
    x = scattered(on_the_cpu, spconv)
    nets = [spconv.SparseSequential(form.SubMConv3d(3, 3, 3)) for form in (spconv, other)]
    for source, target in nets, nets[::-1]:
        torch.save(source.state_dict(), tmp_path / "state.pt")
        state = torch.load(tmp_path / "state.pt", weights_only=True)
        assert list(state) == ["0.weight", "0.bias"]
        source.load_state_dict(state)
        with pytest.raises(RuntimeError, match=r"0\.weight was saved in .*convert_state_dict"):
            target.load_state_dict(state, strict=False)
        target.load_state_dict(spconv.convert_state_dict(target, state))
        assert_matches(target(x).features, source(x).features)


@pytest.mark.parametrize("layout", ["RSCK", "RSKC"])
def test_the_environment_can_name_the_layout_of_checkpoints(layout, monkeypatch):
    def net(form):
        return form.SparseSequential(form.SubMConv3d(3, 3, 3), form.SubMConv3d(3, 5, 1))

    old, x = net(cvops), scattered(on_the_cpu, spconv)
    state = old.state_dict()
    if layout == "RSKC":
        state["0.weight"] = state["0.weight"].mT
        state["1.weight"] = state["1.weight"].view(1, 1, 1, 5, 3)
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", layout)
    (new := net(spconv)).load_state_dict(state)
    assert_matches(new(x).features, old(x).features)


# ---- torch.fx


class Doubled(spconv.SubMConv3d):
    def forward(self, input):
        result = super().forward(input)
        return result + result


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        branches = spconv.ConcatTable().add(spconv.SparseBatchNorm(4)).add(Doubled(4, 4, 3))
        self.fine = spconv.SparseSequential(
            spconv.SubMConv3d(3, 4, 3, indice_key="a"), nn.Tanh(), branches, spconv.JoinTable()
        )
        self.fine[0].act_type = Activation.Sigmoid
        self.down = spconv.SparseConv3d(8, 8, 2, 2, indice_key="b", record_voxel_count=True)
        self.average, self.pool = spconv.SparseAvgPool3d(2), spconv.SparseGlobalMaxPool()
        self.head = spconv.SparseSequential(
            spconv.SparseInverseConv3d(8, 2, 2, "b"), spconv.ToDense(), nn.Flatten()
        )

    def forward(self, features, indices, shape, batch_size):
        x = self.fine(spconv.SparseConvTensor(features, indices, shape, batch_size))
        x = x + x.replace_feature(x.features.relu())
        x = spconv.SparseConvTensor.from_dense(x.dense(channels_first=False))
        y = spconv.sparse_add(self.down(x), self.average(x))
        return self.head(y), self.pool(y), y.dense()


@pytest.mark.parametrize("leaves", [(), spconv.SparseConvolution, spconv.SparseModule])
def test_a_traced_network_computes_the_same(leaves):
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, leaves) or super().is_leaf_module(module, name)

    model = Network().eval()
    traced = fx.GraphModule(model, Tracer().trace(model))
    for shape in [5, 6, 7], [4, 4, 9]:
        x = scattered(on_the_cpu, spconv, shape)
        inputs = x.features, x.indices, shape, 2
        torch.testing.assert_close(traced(*inputs), model(*inputs), rtol=0, atol=0)
    if leaves is not spconv.SparseModule:
        assert "head.0" in [node.target for node in traced.graph.nodes if node.op == "call_module"]
