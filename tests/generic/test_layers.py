"""Every public layer: copying, storing, tracing and distributed training."""

import copy
import datetime
import pickle

import pytest
import torch
from support import (
    RECORDS,
    assert_all_match,
    only_if,
    runs_on,
    slow,
    some,
)
from torch import distributed, nn

import cvops
from cvops.compat import dcnv2, stylegan2, torchvision
from cvops.testing import record_kernels
from cvops.testing.record import layer_records

LAYERS = {layer.kind: layer for layer in layer_records()}
every_layer = pytest.mark.parametrize(
    "kind", LAYERS, ids=lambda kind: f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"
)


def build(kind):
    """With no parameter left at zero, so that every one matters."""
    layer = kind(*LAYERS[kind].arguments)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def inputs_of(kind, count):
    return LAYERS[kind].inputs(count)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def is_differentiable(kind):
    return LAYERS[kind].features is not None


def test_every_layer_has_a_record():
    public = [
        getattr(each, name)
        for each in (cvops, dcnv2, stylegan2, torchvision)
        for name in each.__all__
    ]
    layers = {x for x in public if isinstance(x, type) and issubclass(x, nn.Module)}
    # Those of sparse tensors, and those with no op, have tests of their own.
    layers = {x for x in layers if ".plain." not in x.__module__}
    assert set(LAYERS) == {x for x in layers if not issubclass(x, cvops.SparseModule)}


@every_layer
def test_copies_compute_the_same(kind):
    layer, inputs = build(kind), inputs_of(kind, 3)
    restored = build(kind)
    restored.load_state_dict(layer.state_dict())
    expected = layer(*inputs)
    assert first(expected).any()
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), restored:
        torch.testing.assert_close(twin(*inputs), expected, rtol=0, atol=0)
        assert repr(twin) == repr(layer)


@every_layer
@pytest.mark.parametrize("backend", ["auto", "python"])
@only_if(is_differentiable)
def test_an_empty_batch_gives_every_parameter_a_zero_gradient(kind, backend):
    """DistributedDataParallel waits for ever for one that gets none."""
    model = Scaled(build(kind))
    with cvops.use_backend(backend):
        gradients = torch.autograd.grad(model(*inputs_of(kind, 0)), list(model.parameters()))
    assert not any(each.any() for each in gradients)


@every_layer
def test_torch_fx_traces_it(kind):
    layer, inputs = build(kind), inputs_of(kind, 3)
    traced = torch.fx.symbolic_trace(layer)
    targets = [node.target for node in traced.graph.nodes]
    if LAYERS[kind].is_one_fx_node:
        targets = [getattr(each, "__module__", "") for each in targets]
    assert any(str(each).startswith("cvops.") for each in targets)
    torch.testing.assert_close(traced(*inputs), layer(*inputs), rtol=0, atol=0)


class Scaled(nn.Module):
    """A loss, with a parameter that only the op's backward pass can reach."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(torch.ones(()))

    def forward(self, *inputs):
        place = LAYERS[type(self.layer)].features
        scaled = (x * self.scale if i == place else x for i, x in enumerate(inputs))
        return first(self.layer(*scaled)).sin().sum()


def train_on_one_rank(rank, rendezvous):
    limit = datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", f"file://{rendezvous}", limit, 2, rank)
    for kind in filter(is_differentiable, LAYERS):
        torch.manual_seed(0)
        alone = Scaled(build(kind))
        shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (alone, shared)]
        for counts in (3, 0), (0, 2), (1, 4):
            batches = [inputs_of(kind, count) for count in counts]
            with record_kernels() as calls:
                shared(*batches[rank]).backward()
            for call in some(calls):
                assert call.backend == ("cpu" if runs_on(RECORDS[call.op], "cpu") else "python")
            (sum(alone(*batch) for batch in batches) / 2).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            assert_all_match(shared.parameters(), alone.parameters())
        assert alone.scale != 1
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no torch.distributed")
@slow
def test_two_ranks_train_as_one_process_though_one_has_no_boxes(tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path / "rendezvous",), nprocs=2)
