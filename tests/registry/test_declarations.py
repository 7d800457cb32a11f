"""What a declaration can say, on ops made up for the purpose."""

import pytest
import torch
from support import assert_all_match, running_on

from cvops import use_backend
from cvops.registry import Operator, backends, operators
from cvops.registry.tensors import unknown_size
from cvops.testing import record_kernels

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def nothing(*_):
    pass


# ---- Several results, one of integers, which the backward pass reads; and a list of floats


def peaks(x, scales):
    largest, places = x.max(1)
    return largest.square() * scales[0], places, x.sum(1) * scales[1]


def peaks_backward(of_largest, of_places, of_sums, x, scales, places, needs):
    assert of_places is None
    slope = 2 * scales[0] * x.gather(1, places[:, None]) * of_largest[:, None]
    return [(of_sums * scales[1])[:, None].expand_as(x).scatter_add(1, places[:, None], slope)]


def peaks_like(x, _):
    return tuple(x.new_empty(x.shape[0], dtype=each) for each in (x.dtype, torch.int64, x.dtype))


several = Operator(
    "test_peaks",
    "Tensor x, float[] scales",
    differentiable=("x",),
    returns="(Tensor largest, Tensor places, Tensor sums)",
    saves=("x", "places"),
    check=nothing,
    output=peaks_like,
)
backends()["python"].register("test_peaks", peaks)
backends()["cpu"].register("test_peaks", peaks, peaks_backward)


def loss(x):
    largest, places, sums = several(x, (2.0, 3))
    return (largest.sin() * (places + 1) + sums.cos()).sum()


def test_several_results_have_first_and_second_derivatives():
    x = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    with running_on("cpu") as calls:
        assert [each.requires_grad for each in several(x, [1.0, 1.0])] == [True, False, True]
        assert torch.autograd.gradcheck(lambda x: several(x, (2.0, 3.0))[::2], x)
    assert ("test_peaks", "cpu", "backward") in calls
    assert torch.autograd.gradgradcheck(loss, x)


@pytest.mark.parametrize(
    "derive",
    [
        torch.func.grad(loss),
        torch.vmap(lambda row: torch.func.grad(loss)(row[None])),
        torch.func.hessian(loss),
        torch.func.jacrev(torch.func.grad(loss)),
        lambda x: torch.autograd.grad(several(x.requires_grad_(), (2.0, 3.0))[2].sum(), x)[0],
        lambda x: torch.autograd.grad(
            torch.compile(loss, backend="aot_eager", fullgraph=True)(x.requires_grad_()), x
        )[0],
    ],
    ids=["grad", "vmap", "hessian", "jacrev", "one result unused", "compiled"],
)
def test_several_results_under_transforms(derive):
    x = torch.randn(3, 4)
    with use_backend("python"):
        expected = derive(x.clone())
    assert_all_match([derive(x.clone())], [expected])


def test_a_saved_result_is_checked():
    x, grad = torch.randn(3, 4), torch.ones(3)
    backward = torch.ops.cvops._test_peaks_backward
    with pytest.raises(ValueError, match=r"test_peaks: places is \(\(2,\)"):
        backward(grad, None, grad, x, [1.0, 1.0], torch.zeros(2).long(), [True], "cpu")


# ---- Integers in, booleans and a size that depends on the data out


def multiples(numbers, wanted, divisor):
    found = (numbers % divisor == 0) & (True if wanted is None else wanted)
    return found, numbers[found]


search = Operator(
    "test_multiples",
    "Tensor numbers, Tensor? wanted, SymInt divisor",
    differentiable=(),
    returns="(Tensor, Tensor)",
    sized_by_values=True,
    check=nothing,
    output=lambda x, *_: (torch.empty_like(x, dtype=torch.bool), x.new_empty(unknown_size())),
)
backends()["python"].register("test_multiples", multiples)


def test_integers_booleans_and_sizes_by_values():
    compiled = torch.compile(lambda *x: search(*x), backend="aot_eager", fullgraph=True)
    for function in search, compiled:
        with record_kernels() as calls:
            found, numbers = function(torch.arange(7), torch.arange(7) > 0, 3)
        assert (found.dtype, found.sum(), numbers.tolist()) == (torch.bool, 2, [3, 6])
        assert len(calls) == 1


# ---- What cannot be honoured


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ("int size, Tensor x", {}, "first argument must be a Tensor"),
        ("Tensor x, Tensor[] more", {}, r"more is List\[Tensor\]"),
        ("Tensor(a!) x", {}, "x must be positional, unchanged"),
        ("Tensor x, int size=1", {}, "size must be .* without default"),
        ("Tensor x, *, int size", {}, "size must be positional"),
        ("Tensor x, str backend", {}, "the name backend is the registry's"),
        ("Tensor x,, int", {}, ""),
        ("Tensor x, float gain", {"differentiable": ["gain"]}, "differentiable names 'gain'"),
        ("Tensor x", {"autocast": ["y"]}, "autocast names 'y'; expected one of x"),
        ("Tensor x", {"feature_maps": ["x"]}, "feature_maps must be among differentiable"),
        ("Tensor x", {"returns": "int"}, "expected one or more new tensors"),
        ("Tensor x", {"returns": "Tensor[]"}, "expected one or more new tensors"),
        ("Tensor x", {"returns": "()"}, "expected one or more new tensors"),
        ("Tensor x", {"saves": ["x"]}, "saves is for a backward pass"),
        ("Tensor x", {"differentiable": ["x"], "saves": ["y"]}, "saves names 'y'"),
        ("Tensor x", {"differentiable": ["x"], "sized_by_values": True}, "can have no gradient"),
        (
            "Tensor x",
            {"differentiable": ["x"], "returns": "Tensor y", "saves": ["y"]},
            "beside a result",
        ),
    ],
)
def test_it_is_refused_and_declares_nothing(arguments, options, message):
    options = {"differentiable": (), "check": nothing, "output": nothing} | options
    with pytest.raises(ValueError, match=f"(?s)^test_refused cannot be declared: .*{message}"):
        Operator("test_refused", arguments, **options)
    assert "test_refused" not in operators()
    assert not hasattr(torch.ops.cvops, "test_refused")


def test_a_name_cannot_be_declared_twice():
    with pytest.raises(ValueError, match="another op has that name"):
        Operator("nms", "Tensor x", differentiable=(), check=nothing, output=nothing)
