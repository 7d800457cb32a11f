"""What only a large or a repeated layer reaches: cached lists, bricks, and blocks of many tiles."""

import gc
import weakref

import pytest
import torch
from scenes import either_form, scattered
from support import every_real_backend, only_if

import cvops
from cvops.backends.common.sparse import rulebook
from cvops.backends.cuda import library
from cvops.compat import spconv
from cvops.registry.constants import memo_of
from cvops.testing import requires_device


def u_net(form):
    return form.SparseSequential(
        *(form.SubMConv3d(3, 3, 3, indice_key="fine") for _ in range(2)),
        form.SparseConv3d(3, 4, 3, 2, 1, indice_key="down"),
        form.SparseInverseConv3d(4, 3, 3, "down"),
        form.SubMConv3d(3, 2, 3, indice_key="fine"),
    )


@every_real_backend
@only_if(lambda backend: backend != "triton")  # It has no such cache, and sums in no fixed order.
@either_form
def test_a_rulebook_is_reversed_once_and_freed_with_its_cache(tensor, device, form, monkeypatch):
    reversals, reverse = [], rulebook._reverse
    monkeypatch.setattr(rulebook, "_reverse", lambda *x: (reversals.append(1), reverse(*x))[1])
    net, x = u_net(form).to(device), scattered(tensor, form)
    y, inputs = net(x), [x.features, *net.parameters()]
    first, second = (
        torch.autograd.grad(y.features.sin().sum(), inputs, retain_graph=True) for _ in range(2)
    )
    assert len(reversals) <= 1
    with monkeypatch.context() as without_cache:
        without_cache.setattr("cvops.ops.sparse._pairs.declare_constant", lambda table: None)
        expected = torch.autograd.grad(net(x).features.sin().sum(), inputs)
    for gradients in first, second:
        assert all(map(torch.equal, gradients, expected))

    tables = [pairs.table for pairs in y.indice_dict.values()]
    assert all(memo_of(table) is not None for table in tables)
    references = [weakref.ref(table) for table in (*tables, y.indice_dict["down"].reversed().table)]
    gc.disable()  # A cycle would hold a GPU's memory until the collector happened to run.
    try:
        del tables, y
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@every_real_backend
@either_form
def test_autocast_rounds_the_weight_but_not_its_gradient(tensor, device, form):
    layer, x = form.SubMConv3d(3, 5, 3, bias=False).to(device), scattered(tensor, form)
    with torch.autocast(device, torch.bfloat16):
        result = layer(x).features
    (gradient,) = torch.autograd.grad(result.float().sum(), layer.weight)
    assert gradient.is_contiguous() and not torch.equal(gradient, gradient.bfloat16().float())
    x = x.to(torch.bfloat16)
    with pytest.raises(
        ValueError, match=r"weight has dtype torch.float32; expected torch.bfloat16"
    ):
        layer(x)
    assert torch.equal(result, layer.bfloat16()(x).features)


def crowded_sites(rows, shape):
    limits = torch.tensor([2, *shape], device="cuda")
    return (torch.rand(rows, len(limits), device="cuda") * limits).int()


@requires_device("cuda")
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((41, 50, 63), (3, 3, 3)),
        ((9, 10, 11), (5, 5, 5)),
        ((30, 31, 2**29), (7, 7, 7)),
        ((301, 302), (4, 7)),
        ((70001,), (33,)),
        ((9, 20, 21, 22), (3, 2, 3, 3)),
        ((300, 300), (1, 255)),
        ((300, 300), (19, 19)),  # too many taps for bricks
    ],
)
def test_a_large_search(shape, kernel):
    indices = crowded_sites(80_001, [min(side, 70001 if len(shape) < 3 else 63) for side in shape])
    indices[:, -1] += max(shape[-1] - 70001, 0)
    indices[100:300], indices[7, 0], indices[9, -1] = indices[99].clone(), 2, -1
    arguments = indices, 2, shape, kernel, [1] * len(shape)
    got, expected = (
        torch.ops.cvops.sparse_neighbour_map(*arguments, x) for x in ("cuda", "python")
    )
    assert all(map(torch.equal, got, expected))


@requires_device("cuda")
@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32", "tf32"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "kernel"),
    [
        (90_000, 96, 96, 3),
        (70_000, 24, 32, 3),
        (50_000, 128, 70, 3),
        (20_000, 160, 192, 3),
        (6000, 64, 256, 3),
        (40_000, 40, 250, 3),
        (40_000, 40, 136, 1),
        (20_000, 56, 64, 5),
    ],
)
def test_a_layer_of_many_tiles(precision, rows, inputs, outputs, kernel, monkeypatch):
    """Small whole numbers make every sum exact, so the backends must agree to the last bit."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    dtype = getattr(torch, precision, torch.float32)
    features = torch.randint(-1, 2, (rows, inputs), device="cuda").to(dtype).requires_grad_()
    x = spconv.SparseConvTensor(features, crowded_sites(rows, (60, 70, 80)), (60, 70, 80), 2)
    layer = spconv.SubMConv3d(inputs, outputs, kernel, bias=False, indice_key="a").cuda()
    layer.weight.data = torch.randint_like(layer.weight, -1, 2)
    grad, results = torch.randint(-1, 2, (rows, outputs), device="cuda").to(dtype), []
    for backend in "cuda", "python":
        with cvops.use_backend(backend), torch.autocast("cuda", dtype, dtype.itemsize == 2):
            y = layer(x).features
            with torch.no_grad():
                fused = cvops.fused_sparse_conv(layer, x, None, grad, torch.relu).features
        results.append([y, fused, *torch.autograd.grad(y, [features, layer.weight], grad)])
    for got, expected in zip(*results):
        assert torch.equal(got, expected)


def wide_step(channels, dtype, backend, spoil=lambda features, grad, indices: None):
    """Returns a layer's result and gradients, from values that are exact in float32."""
    torch.manual_seed(0)
    indices = crowded_sites(30_000, (30, 40, 50)).unique(dim=0)
    features, grad = torch.randn(2, len(indices), channels, device="cuda").to(dtype).unbind()
    spoil(features, grad, indices)
    layer = spconv.SubMConv3d(channels, channels, 3, bias=False).cuda().to(dtype)
    x = spconv.SparseConvTensor(features.requires_grad_(), indices, (30, 40, 50), 2)
    with cvops.use_backend(backend):
        y = layer(x).features
    return y, *torch.autograd.grad(y, [features, layer.weight], grad)


@requires_device("cuda")
@pytest.mark.parametrize("channels", [32, 48, 128])
def test_tf32_only_if_allowed(channels, monkeypatch):
    def errors():
        pairs = zip(wide_step(channels, torch.float32, "cuda"), exact)
        return [((got - wanted).norm() / wanted.norm()).item() for got, wanted in pairs]

    exact = wide_step(channels, torch.float64, "python")
    assert max(errors()) < 2e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    rounded = errors()
    # Operands that were truncated, and not rounded, would give twice this.
    assert max(rounded) < 4e-4
    (architecture,) = library().launch("probe", 1, torch.cuda.current_device(), 0, (), {})
    if architecture >= 80:
        assert min(rounded) > 1e-4


@requires_device("cuda")
@pytest.mark.parametrize("precision", ["float16", "float32", "tf32"])
@pytest.mark.parametrize("channels", [32, 48, 128])
def test_a_wide_layer_keeps_what_is_not_finite_in_its_place(channels, precision, monkeypatch):
    def spoil(features, grad, indices):
        features[100, 3], features[9000, 30], grad[20_000, 17] = torch.inf, torch.nan, -torch.inf
        features[15_000, 5:6] = features.new_zeros(1) / 0  # the GPU's own bits for NaN
        indices[7, 1] = -1

    dtype = getattr(torch, precision, torch.float32)
    expected = wide_step(channels, torch.float64, "cuda", spoil)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    for got, wanted in zip(wide_step(channels, dtype, "cuda", spoil), expected):
        assert torch.equal(got.isnan(), wanted.isnan()) and torch.equal(got.isinf(), wanted.isinf())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_device("cuda"))])
@pytest.mark.parametrize("batch_size", [8, 2**30], ids=["in a bitmap", "by sorting"])
def test_more_outputs_than_int32_can_count_are_refused(device, batch_size):
    indices = torch.zeros(2**16, 2, dtype=torch.int32, device=device)
    window = [2**16], [1], [0], [1], True
    with pytest.raises(ValueError, match=r"can spread to 2\^31 outputs or more; split the batch"):
        torch.ops.cvops.sparse_site_map(indices, batch_size, [9], [2**30], *window, device)
