"""The focal losses against their formulas, and where mmcv's saturate."""

import math

import pytest
import torch
import torchvision
from support import assert_all_match, every_dtype, every_real_backend, running_on

import cvops
from cvops import SigmoidFocalLoss, SoftmaxFocalLoss, sigmoid_focal_loss, softmax_focal_loss
from cvops.testing import assert_matches, requires_device

both_losses = pytest.mark.parametrize("loss", [sigmoid_focal_loss, softmax_focal_loss])


def with_gradient(loss, input, *args, upstream=None):
    result = loss(input := input.detach().requires_grad_(), *args)
    return result, torch.autograd.grad(result, input, upstream)[0]


@every_real_backend
def test_sigmoid_matches_torchvision(tensor):
    input, target = torch.randn(9, 4).double() * 3, torch.tensor([0, 1, 2, 3, 4, -1, -7, 2, 4])
    weight = torch.tensor([2, 3, 5, 7.0])
    rows = torch.tensor([2, 3, 5, 7, 1, 1, 1, 5, 1])[:, None]

    def theirs(input):
        labels = (target[:, None] == torch.arange(4)).double()
        return (torchvision.ops.sigmoid_focal_loss(input, labels, 0.3, 1.7) * rows).sum() / 9

    args = tensor(input, torch.float64), tensor(target, torch.int64), 1.7, 0.3, tensor(weight)
    assert_all_match(with_gradient(sigmoid_focal_loss, *args), with_gradient(theirs, input))


@every_real_backend
@pytest.mark.parametrize("rows", [4, 7])
def test_softmax_scales_each_row_by_its_own_upstream_gradient(tensor, rows):
    input, upstream = torch.randn(rows, 4).double(), torch.randn(rows).double()
    target, weight = torch.arange(rows) % 4, torch.tensor([2, 3, 5, 7.0])

    def formula(input):
        p = input.softmax(1)[range(rows), target]
        return -0.3 * weight.double()[target] * (1 - p) ** 1.7 * p.log()

    args = (
        tensor(input, torch.float64),
        tensor(target, torch.int64),
        1.7,
        0.3,
        tensor(weight),
        "none",
    )
    assert_all_match(
        with_gradient(softmax_focal_loss, *args, upstream=tensor(upstream, torch.float64)),
        with_gradient(formula, input, upstream=upstream),
    )


@every_real_backend
def test_an_ignored_row_is_exactly_zero_and_still_counts(tensor):
    input, target = tensor([[0, 0], [math.nan, math.inf]]), tensor([0, -100], torch.int64)
    loss, gradient = with_gradient(softmax_focal_loss, input, target, 0, 1, tensor([4, math.nan]))
    assert loss.item() == pytest.approx(2 * math.log(2))
    assert gradient.tolist() == [pytest.approx([-1, 1]), [0, 0]]


@every_real_backend
@every_dtype
@pytest.mark.parametrize(
    ("logit", "label", "loss", "slope"),
    [
        (20, 1, 15, 0.75),
        (200, 1, 150, 0.75),
        (-200, 0, 50, -0.25),
        (200, 0, 0, 0),
        (-math.inf, 1, 0, 0),
    ],
)
def test_sigmoid_does_not_saturate(tensor, dtype, logit, label, loss, slope):
    args = tensor([[logit]], dtype), tensor([label], torch.int64), 2, 0.25, None, "sum"
    results = [x.item() for x in with_gradient(sigmoid_focal_loss, *args)]
    assert results == pytest.approx([loss, slope], rel=1e-6)


@every_real_backend
@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("others", [-500, -math.inf])
def test_softmax_where_p_rounds_to_one_or_zero(tensor, gamma, others):
    input, target = tensor([[0, others, others], [-500, 0, others]]), tensor([0, 0], torch.int64)
    loss, gradient = with_gradient(softmax_focal_loss, input, target, gamma, 1, None, "sum")
    assert loss.item() == 500
    assert gradient.tolist() == [[0, 0, 0], pytest.approx([-1, 1, 0])]


@every_real_backend
@both_losses
def test_easy_examples_keep_their_relative_precision(tensor, loss):
    input = torch.stack([torch.linspace(3, 12, 50), -torch.linspace(3, 12, 50)], 1)
    target = tensor([0] * 50, torch.int64)
    single, double = (
        loss(tensor(input, t), target, reduction="none") for t in (torch.float32, torch.float64)
    )
    torch.testing.assert_close(single.double(), double, rtol=1e-5, atol=0)


@every_real_backend
@both_losses
def test_nan_spoils_its_own_row_alone(tensor, loss):
    input, target = tensor([[1, math.nan, 2], [1, 2, 3]]), tensor([0, 0], torch.int64)
    assert loss(input, target, reduction="none").view(2, -1).sum(1).isnan().tolist() == [
        True,
        False,
    ]


@every_real_backend
@both_losses
def test_a_half_mean_survives_a_sum_that_half_cannot_hold(tensor, loss):
    input, target = tensor([[-100, 0]], torch.half).repeat(5000, 1), tensor([0] * 5000, torch.int64)
    assert loss(input, target, 2, 1).item() == 100


@every_real_backend
@both_losses
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_gradcheck_of_reductions(tensor, loss, reduction):
    args = (
        tensor(torch.randn(3, 4), torch.float64).requires_grad_(),
        tensor([0, 3, -1], torch.int64),
    )
    assert torch.autograd.gradcheck(loss, (*args, 1.5, 0.3, None, reduction))


@every_real_backend
@pytest.mark.filterwarnings("ignore:Input #.* is not a double")
def test_gradcheck_of_the_layer_in_float32(tensor):
    args = tensor(torch.randn(3, 3)).requires_grad_(), tensor([0, 2, 1], torch.int64)
    assert torch.autograd.gradcheck(SoftmaxFocalLoss(2.0, 0.25), args, eps=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    ("layer", "loss"),
    [(SigmoidFocalLoss, sigmoid_focal_loss), (SoftmaxFocalLoss, softmax_focal_loss)],
)
def test_layers(layer, loss):
    input, target, options = (
        torch.randn(3, 2),
        torch.tensor([0, 1, 1]),
        (1.5, 0.3, torch.rand(2), "sum"),
    )
    assert torch.equal(layer(*options)(input, target), loss(input, target, *options))
    assert list(layer(*options).state_dict()) == ["weight"]
    assert not layer(2, 0.25).state_dict()
    with pytest.raises(AssertionError, match="target has dtype"):
        layer(2, 0.25)(input, target.float())


@both_losses
def test_threads_do_not_change_the_bits(loss):
    input, target, previous = (
        torch.randn(9000, 19),
        torch.randint(19, (9000,)),
        torch.get_num_threads(),
    )
    results = []
    with running_on("cpu"):
        for threads in 1, 3, previous:
            torch.set_num_threads(threads)
            results.append(loss(input, target).item())
    assert len(set(results)) == 1


@requires_device("cuda")
@both_losses
def test_more_than_2_to_the_31_elements(loss):
    input = torch.randn(2**31 // 81 + 9, 81, device="cuda", dtype=torch.half)
    target = torch.randint(81, input.shape[:1], device="cuda")
    with running_on("cuda"):
        every, alone = (
            with_gradient(loss, input[i:], target[i:], 2, 0.25, None, "sum")[1] for i in (0, -1)
        )
    assert_matches(every[-1:], alone)


@every_real_backend
@pytest.mark.parametrize("loss", [cvops.sigmoid_focal_loss, cvops.softmax_focal_loss])
@pytest.mark.parametrize("label", [0, 1])
def test_a_nan_logit_has_a_nan_gradient_and_spares_other_rows(tensor, loss, label):
    logits = tensor([[torch.nan, 1], [2, 3]]).requires_grad_()
    (gradient,) = torch.autograd.grad(loss(logits, tensor([label, 0], torch.int64)), logits)
    assert gradient[0, 0].isnan()
    assert gradient[1].isfinite().all()
