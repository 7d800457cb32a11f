"""The names that need no kernel."""

import datetime
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import distributed, nn

import cvops
from cvops.compat import mmcv as hook

needs_mmcv = pytest.mark.skipif(not find_spec("mmcv"), reason='needs the "mmdet" extra')


@pytest.fixture
def ops():
    hook.install()
    return import_module("mmcv.ops")


@needs_mmcv
def test_cvops_has_every_name_of_mmcv_ops(ops):
    assert len(ops.__all__) >= 120 and set(ops.__all__) <= set(cvops.__all__)


@needs_mmcv
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CrissCrossAttention", (16,)),
        ("SAConv2d", (16, 4, 3, 2, 1)),
        ("SAConv2d", (16, 4, 3, 1, 1, 1, 2, False, True)),
        *(("CornerPool", (mode,)) for mode in ("top", "bottom", "left", "right")),
        ("SimpleRoIAlign", ((2, 3), 0.5)),
        ("SimpleRoIAlign", (2, 0.5, False)),
    ],
)
def test_layers_agree_with_mmcvs(ops, name, arguments):
    theirs, ours = getattr(ops, name)(*arguments), getattr(cvops, name)(*arguments)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.1)
    if name == "SAConv2d" and theirs.bias is not None:  # mmcv's never adds it
        nn.init.zeros_(theirs.bias)
    ours.load_state_dict(theirs.state_dict())
    inputs = [torch.randn(2, 16, 6, 7).requires_grad_()]
    inputs += [torch.tensor([[0, 1, 2, 9, 8], [1, -3, 0, 20, 5.0]])] * ("RoI" in name)
    results = (
        [y, *torch.autograd.grad(y.sin().sum(), inputs[0])]
        for y in (ours(*inputs), theirs(*inputs))
    )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_simple_roi_align_keeps_the_order_of_its_boxes():
    maps, layer = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, 4, 4), cvops.SimpleRoIAlign(1, 1)
    rois = torch.tensor([[1.0, 1, 1, 3, 3], [0, 1, 1, 3, 3]])
    assert layer(maps, rois).flatten().tolist() == [1, 0] and layer(maps, rois[:0]).shape == (
        0,
        1,
        1,
        1,
    )


def test_a_plain_convolution_loads_into_a_switchable_one():
    plain, switchable, x = (
        nn.Conv2d(3, 4, 3, 1, 1, bias=False),
        cvops.SAConv2d(3, 4, 3, 1, 1, bias=False),
        torch.randn(1, 3, 6, 6),
    )
    missing = switchable.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert not {"weight_gamma", "weight_beta"} & set(missing)
    torch.testing.assert_close(switchable(x), plain(x))


def test_weight_gradients_can_be_skipped():
    x, weight = (torch.ones(1, 1, 1, 1, requires_grad=True) for _ in range(2))
    with cvops.conv2d_gradfix.no_weight_gradients():
        cvops.conv_transpose2d(cvops.conv2d(x, weight), weight, stride=2).backward()
    assert x.grad == 1 and weight.grad is None


def test_the_deprecated_layers_warn():
    with pytest.warns(DeprecationWarning, match="Linear"):
        assert cvops.Linear(2, 3)(torch.ones(2)).shape == (3,)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False}]
)
def test_alone_it_is_batch_norm(options):
    ours, theirs = cvops.SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options)
    theirs.load_state_dict(ours.state_dict())
    for x, training in (
        (torch.randn(4, 3), True),
        (torch.randn(2, 3, 5) + 9, True),
        (torch.randn(2, 3), False),
    ):
        torch.testing.assert_close(ours.train(training)(x), theirs.train(training)(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def normalise_on_one_rank(rank, rendezvous):
    distributed.init_process_group(
        "gloo", f"file://{rendezvous}", datetime.timedelta(seconds=60), 2, rank
    )
    torch.manual_seed(0)
    for mode, counts in ("N", (3, 1)), ("default", (3, 1)), ("default", (0, 3)), ("N", (2, 0)):
        shared, alone = cvops.SyncBatchNorm(3, stats_mode=mode).double(), nn.BatchNorm2d(3).double()
        alone.load_state_dict(shared.state_dict())
        whole, upstream = torch.randn(2, sum(counts), 3, 4, 5, dtype=torch.float64)
        own = whole.split(counts)[rank].clone().requires_grad_()
        actual, expected = shared(own), alone(whole.requires_grad_())
        actual.backward(upstream.split(counts)[rank]), expected.backward(upstream)
        torch.testing.assert_close(
            [actual, own.grad], [x.split(counts)[rank] for x in (expected, whole.grad)]
        )
        torch.testing.assert_close(
            *([x.grad * n for x in y.parameters()] for y, n in ((shared, 2), (alone, 1)))
        )
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())
    before = shared.running_var.clone()
    shared(own[:0])
    assert torch.equal(shared.running_var, before) and shared.num_batches_tracked == 2
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="this torch has no torch.distributed")
def test_two_ranks_normalise_as_one_batch(tmp_path):
    torch.multiprocessing.spawn(normalise_on_one_rank, (tmp_path / "rendezvous",), nprocs=2)


def test_a_plain_convolutions_checkpoint_gives_the_same_in_saconv():
    plain, layer, x = (
        nn.Conv2d(4, 6, 3, padding=1),
        cvops.SAConv2d(4, 6, 3, padding=1),
        torch.randn(2, 4, 8, 8),
    )
    layer.load_state_dict(plain.state_dict(), strict=False)
    torch.testing.assert_close(layer(x), plain(x))


def test_simple_roi_align_refuses_a_box_of_no_image():
    with pytest.raises(ValueError, match="image index 2"):
        cvops.SimpleRoIAlign(2, 1)(torch.ones(2, 1, 4, 4), torch.tensor([[2.0, 0, 0, 3, 3]]))
