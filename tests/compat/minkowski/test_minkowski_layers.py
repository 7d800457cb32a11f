"""MinkowskiEngine's layers on the stand-in, against dense layers and against their definitions."""

import copy
import itertools
import math
import pickle
from random import Random

import pytest
import torch
import torch.nn.functional as F
from support import every_real_backend
from torch.testing import assert_close

from cvops.compat._adapters.points.minkowski import manager
from cvops.testing import record_kernels, requires_device

# The sites lie within REACH cells of the origin, and a dense grid has MARGIN cells on each side.
REACH, MARGIN = 4, 12


def scenes(me, tensor, axes=3, channels=3, stride=1, rows=80, **options):
    cells = torch.randint(-REACH, REACH, (rows, axes)) * stride
    sites = tensor(torch.cat([torch.randint(2, (rows, 1)), cells], 1), torch.int32)
    features = tensor(torch.randn(rows, channels), torch.float64)
    return me.SparseTensor(features, sites, stride, requires_grad=True, **options)


def places(x, unit):
    return x.C[:, 0].long(), *(x.C[:, 1:].long() // unit + MARGIN).unbind(1)


def dense(x, unit=1):
    grid = x.F.new_zeros(2, *[2 * MARGIN] * x.D, x.shape[1])
    return grid.index_put(places(x, unit), x.F).movedim(-1, 1)


def at(grid, x, unit=1):
    return grid.movedim(1, -1)[places(x, unit)]


def dense_layer(grid, matrices, sides, dilation, is_transposed=False, groups=1):
    """Runs torch's layer at every cell. The first axis is the fastest among the taps."""
    axes = len(sides)
    weight = matrices.unflatten(0, sides[::-1]).permute(*range(axes + 1, -1, -1))
    before = [side // 2 * step * (side % 2) for side, step in zip(sides, dilation)]
    if is_transposed:
        convolve = getattr(F, f"conv_transpose{axes}d")
        whole = convolve(grid, weight.transpose(0, 1), dilation=dilation)
        return whole[(..., *(slice(start, None) for start in before))]
    padded = F.pad(grid, [size for start in reversed(before) for size in (start, MARGIN // 2)])
    return getattr(F, f"conv{axes}d")(padded, weight, dilation=dilation, groups=groups)


def assert_same_with_gradients(actual, expected, *inputs):
    assert_close(actual, expected)
    assert_close(
        *(torch.autograd.grad(x.sin().sum(), inputs, retain_graph=True) for x in (actual, expected))
    )


def site_set(x):
    sites = {tuple(site) for site in x.C.tolist()}
    assert len(sites) == len(x)
    return sites


def drawn(seed):
    """Returns the axes, the input's tensor stride, and a layer's sides, stride and dilation."""
    random, axes = Random(seed), (2, 1, 2, 3)[seed % 4]
    torch.manual_seed(seed)
    sizes = ([random.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    sides, stride, dilation = sizes
    return axes, random.choice([1, 2]), [max(sides[0], 2), *sides[1:]], stride, dilation


@every_real_backend
@pytest.mark.parametrize("seed", range(8))
def test_a_convolution_and_its_transpose_are_dense_ones_at_the_sites(me, tensor, seed):
    axes, unit, sides, stride, dilation = drawn(seed)
    stride = stride if seed < 6 else [1] * axes
    x, options = scenes(me, tensor, axes, stride=unit), (sides, stride, dilation, True)
    down = me.MinkowskiConvolution(3, 4, *options, dimension=axes).to(x.F)
    up = me.MinkowskiConvolutionTranspose(4, 2, *options, dimension=axes).to(x.F)
    y, steps = down(x), [unit * step for step in stride]
    rounded = {(b, *(v // s * s for v, s in zip(cell, steps))) for b, *cell in site_set(x)}
    assert y.tensor_stride == steps and site_set(y) == rounded
    expected = at(dense_layer(dense(x, unit), down.kernel, sides, dilation), y, unit) + down.bias
    assert_same_with_gradients(y.F, expected, x.F, *down.parameters())
    z = up(y)
    assert z.coordinate_map_key == x.coordinate_map_key
    expected = at(dense_layer(dense(y, unit), up.kernel, sides, dilation, True), z, unit) + up.bias
    assert_same_with_gradients(z.F, expected, y.F, *up.parameters())


@every_real_backend
@pytest.mark.parametrize("seed", range(4))
def test_channelwise_and_pooling_layers_are_dense_ones_at_the_sites(me, tensor, seed):
    axes, unit, sides, stride, dilation = drawn(seed)
    stride = [1] * axes if stride == sides else stride
    x, options = scenes(me, tensor, axes, stride=unit), (sides, stride, dilation)
    layer = me.MinkowskiChannelwiseConvolution(3, *options, True, dimension=axes).to(x.F)
    y, grid, ones = layer(x), dense(x, unit), torch.ones_like(layer.kernel)

    def by_channel(grid, kernel):
        return at(dense_layer(grid, kernel[:, None], sides, dilation, groups=3), y, unit)

    assert_same_with_gradients(y.F, by_channel(grid, layer.kernel) + layer.bias, x.F, layer.kernel)
    sums, counts = by_channel(grid, ones), by_channel((grid != 0).double(), ones)
    taps = torch.stack(
        [by_channel(grid, ones * one[:, None]) for one in torch.eye(len(ones)).to(ones)]
    )
    maxima = taps.where(taps != 0, -torch.inf).amax(0).where(counts > 0, 0)
    for kind, expected in ("Sum", sums), ("Avg", sums / counts.clamp(min=1)), ("Max", maxima):
        pooled = getattr(me, f"Minkowski{kind}Pooling")(*options, dimension=axes)(x)
        assert_same_with_gradients(pooled.F, expected, x.F)
    z, matrices = me.MinkowskiPoolingTranspose(*options, dimension=axes)(y), ones.diag_embed()
    expected = at(dense_layer(dense(y, unit), matrices, sides, dilation, True), z, unit)
    assert_same_with_gradients(z.F, expected, y.F)


@every_real_backend
def test_a_pooling_whose_kernel_is_its_stride_takes_whole_cells(me, tensor):
    x = me.SparseTensor(tensor([[1], [2], [6], [-4]]), tensor([[0, 0], [0, 1], [0, 2], [0, -1]]))
    y = me.MinkowskiAvgPooling(3, 3, dimension=1)(x)
    assert (y.C.tolist(), y.F.tolist()) == ([[0, 0], [0, -3]], [[3], [-4]])
    assert me.MinkowskiMaxPooling(3, 3, dimension=1)(x).F.tolist() == [[6], [-4]]
    assert me.MinkowskiPoolingTranspose(3, 3, dimension=1)(y).F.tolist() == [[3], [3], [3], [-4]]


@every_real_backend
@pytest.mark.parametrize("side", [2, 3])
def test_generative_layers_make_every_site_that_their_kernel_reaches(me, tensor, side):
    x, taps = scenes(me, tensor, 2, stride=2), list(itertools.product(range(2 - side, 2), repeat=2))
    layer = me.MinkowskiGenerativeConvolutionTranspose(3, 2, side, 2, dimension=2).to(x.F)
    y, again = layer(x), layer(x)
    assert site_set(y) == {(b, u + i, v + j) for b, u, v in site_set(x) for i, j in taps}
    assert y.tensor_stride == [1, 1] and y.coordinate_map_key != again.coordinate_map_key
    assert_close(y.F, at(dense_layer(dense(x), layer.kernel, [side] * 2, [1, 1], True), y))
    layer = me.MinkowskiConvolution(3, 2, side, 2, expand_coordinates=True, dimension=2).to(x.F)
    reached = {(b, u + 2 * i, v + 2 * j) for b, u, v in site_set(x) for i, j in taps}
    assert site_set(layer(x)) == {(b, u, v) for b, u, v in reached if u % 4 == v % 4 == 0}


@every_real_backend
def test_a_convolution_onto_given_sites(me, tensor):
    x = scenes(me, tensor, 2)
    other = scenes(me, tensor, 2, coordinate_manager=x.coordinate_manager)
    layer = me.MinkowskiConvolution(3, 2, 3, dimension=2).to(x.F)
    expected = at(dense_layer(dense(x), layer.kernel, [3, 3], [1, 1]), other)
    for given in other, other.coordinate_map_key, other.C:
        assert torch.equal(layer(x, given).C, other.C)
        assert_close(layer(x, given).F, expected)


@every_real_backend
def test_a_cross_on_six_axes_at_the_ends_of_int32(me, tensor):
    centre = torch.tensor([0, 2**31 - 3, 2 - 2**31, 0, 5, -7, 2**30])
    arms = [(1, 1), (1, 2), (1, -2), (1, -1), (2, 1), (2, -1), (6, 1), (6, -1)]
    sites = [centre, *(centre + step * (torch.arange(7) == axis) for axis, step in arms)]
    x = me.SparseTensor(tensor(torch.eye(9)), tensor(torch.stack(sites), torch.int32))
    cross = me.KernelGenerator(
        [5, 3, 1, 1, 1, 3], region_type=me.RegionType.HYPER_CROSS, dimension=6
    )
    layer = me.MinkowskiConvolution(9, 1, kernel_generator=cross, dimension=6).to(x.F)
    assert_close(layer(x).F[0, 0], layer.kernel[..., 0].trace())


@every_real_backend
def test_global_pooling_broadcasting_and_instance_norm_go_by_scene(me, tensor):
    batch = tensor([5, 0, 5, 2, 0, 5, 2], torch.int32)
    features = tensor(torch.randn(7, 3), torch.float64)
    x = me.SparseTensor(features, torch.stack([batch, batch.cumsum(0)], 1), requires_grad=True)
    parts, scene = [x.F[batch == b] for b in (0, 2, 5)], [2, 0, 2, 1, 0, 2, 1]
    for kind, reduce in ("Sum", torch.sum), ("Max", torch.amax), ("Avg", torch.mean):
        y = getattr(me, f"MinkowskiGlobal{kind}Pooling")()(x)
        assert_same_with_gradients(y.F, torch.stack([reduce(part, 0) for part in parts]), x.F)
    assert (y.C.tolist(), y.tensor_stride) == ([[0, 0], [2, 0], [5, 0]], [0])
    means = y.F[scene]
    for kind, expected in {
        "": means,
        "Addition": x.F + means,
        "Multiplication": x.F * means,
        "Concatenation": torch.cat([x.F, means], 1),
    }.items():
        result = getattr(me, f"MinkowskiBroadcast{kind}")()(x, y)
        assert_same_with_gradients(result.F, expected, x.F)
    variances = torch.stack([part.var(0, correction=0) for part in parts])[scene]
    normed = me.MinkowskiInstanceNorm(3).to(x.F)(x).F
    assert_same_with_gradients(normed, (x.F - means) / (variances + 1e-8).sqrt(), x.F)


@every_real_backend
def test_pruning_and_union(me, tensor):
    x = scenes(me, tensor, 2)
    mask = x.F[:, 0] > 0
    kept, none = (me.MinkowskiPruning()(x, each) for each in (mask, mask & False))
    assert torch.equal(kept.C, x.C[mask]) and torch.equal(kept.F, x.F[mask])
    assert me.MinkowskiConvolution(3, 5, 3, 2, dimension=2).to(x.F)(none).shape == (0, 5)
    other = scenes(me, tensor, 2, coordinate_manager=x.coordinate_manager)
    for total in me.MinkowskiUnion()(kept, none, other), kept + other:
        assert site_set(total) == site_set(kept) | site_set(other)
        assert_same_with_gradients(total.F, at(dense(kept) + dense(other), total), x.F, other.F)
    first, second, product = dense(kept), dense(other), kept * other
    assert_close(product.F, at(first * second.where(second != 0, 1), product))


def unet(me):
    blocks, nn = me.modules.resnet_block, torch.nn
    down = [me.MinkowskiConvolution(8, 8, 2, 2, dimension=3) for _ in range(4)]
    up = [me.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3) for _ in range(4)]
    stages = [nn.Sequential(x, blocks.BasicBlock(8, 8, dimension=3)) for x in down + up]
    return nn.Sequential(blocks.BasicBlock(8, 8, dimension=3), *stages).double()


def test_a_network_builds_each_rulebook_once_and_may_count_levels_ahead(me, monkeypatch):
    model, results = unet(me), []
    sites = F.pad(torch.randint(-20, 20, (500, 3), dtype=torch.int32), (1, 0))
    features = torch.randn(500, 8, dtype=torch.float64)
    for levels in 1, 3:
        monkeypatch.setitem(manager.LEVELS_AT_ONCE, "cpu", levels)
        with record_kernels() as calls:
            results.append(model(me.SparseTensor(features, sites)).F)
        assert [call.op for call in calls].count("sparse_lookup") == 5 + 4
    assert torch.equal(*results)


@every_real_backend
def test_a_network_runs_under_autocast(me, tensor):
    x, model = scenes(me, tensor, channels=8, rows=400).float(), unet(me)[:2]
    model = model.append(me.MinkowskiInstanceNorm(8)).to(x.F)
    with torch.autocast(x.device.type, torch.float16):
        assert model[0](x).dtype == torch.float16
        result = model(x).F
    assert_close(result, model(x).F, rtol=0.02, atol=0.02)
    result.sin().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@requires_device("cuda")
def test_on_cuda_a_step_of_a_network_synchronises_twice(me):
    model, sites = unet(me).cuda(), F.pad(torch.randint(-20, 20, (500, 3)), (1, 0)).int().cuda()
    features = torch.randn(500, 8, dtype=torch.float64, device="cuda")
    model(me.SparseTensor(features, sites))  # The kernels' offsets are copied to the device once.
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning) as caught:
            model(me.SparseTensor(features, sites)).F.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(x.message) for x in caught) == 2


def test_state_dicts_have_the_originals_names_and_shapes(me):
    layers = {
        "cube": me.MinkowskiConvolution(2, 4, 3, bias=True, dimension=3),
        "point": me.MinkowskiConvolutionTranspose(2, 4, 1, dimension=3),
        "strided": me.MinkowskiConvolution(2, 4, 1, 2, dimension=3),
        "depthwise": me.MinkowskiChannelwiseConvolution(2, 2, bias=True, dimension=3),
        "norm": me.MinkowskiBatchNorm(2, track_running_stats=False),
        "instance": me.MinkowskiInstanceNorm(2),
        "linear": me.MinkowskiLinear(2, 4, bias=False),
        "slope": me.MinkowskiPReLU(),
    }
    model = pickle.loads(pickle.dumps(copy.deepcopy(torch.nn.ModuleDict(layers))))
    assert {name: tuple(x.shape) for name, x in model.state_dict().items()} == {
        **{"cube.kernel": (27, 2, 4), "cube.bias": (1, 4), "point.kernel": (2, 4)},
        **{"strided.kernel": (1, 2, 4), "depthwise.kernel": (8, 2), "depthwise.bias": (1, 2)},
        **{"norm.bn.weight": (2,), "norm.bn.bias": (2,), "instance.weight": (1, 2)},
        **{"instance.bias": (1, 2), "linear.linear.weight": (4, 2), "slope.module.weight": (1,)},
    }
    assert 0.8 < model["cube"].kernel.abs().max() * math.sqrt(27 * 2) <= 1
    block = me.modules.resnet_block.Bottleneck(8, 2, 2, dimension=3)
    shapes = [tuple(getattr(block, f"conv{i}").kernel.shape) for i in (1, 2, 3)]
    assert shapes == [(8, 2), (27, 2, 2), (2, 8)]
    names = list(model.state_dict())
    me.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model["norm"].bn, torch.nn.SyncBatchNorm) and [*model.state_dict()] == names


def test_mistakes_and_what_is_not_served(me):
    x, other = (scenes(me, lambda x, dtype: x.to(dtype), 2) for _ in range(2))
    layer = me.MinkowskiConvolution(3, 3, 3, dimension=2).double()
    short = me.SparseTensor(x.F[1:], None, 1, x.coordinate_map_key, x.coordinate_manager)
    for message, call in {
        "different coordinate managers": lambda: me.cat(x, other),
        "rows; expected the": lambda: layer(short),
        "got Tensor; expected SparseTensor": lambda: layer(x.F),
        "got D=2; expected 3": lambda: me.MinkowskiMaxPooling(2, dimension=3)(x),
        "multiples of stride": lambda: me.MinkowskiPoolingTranspose(2, 2, dimension=2)(x),
        "expected positive sides": lambda: me.MinkowskiConvolution(3, 3, dimension=2),
        "expected booleans": lambda: me.MinkowskiPruning()(x, x.F[:, 0]),
        "below min_coordinate": x.dense,
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="lacks custom regions"):
        me.KernelGenerator(3, region_type=me.RegionType.CUSTOM, dimension=2)
