"""tin_shift and psa_mask against loops written from their definitions."""

from itertools import product

import pytest
import torch
from support import every_real_backend, running_on

from cvops import PSAMask, TINShift, psa_mask, tin_shift
from cvops.testing import requires_device


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_frames_move_later_and_their_gradients_earlier(tensor, dtype):
    input = tensor([1, 2, 3]).view(1, 3, 1, 1).repeat(1, 1, 5, 1).requires_grad_()
    limits = torch.iinfo(dtype)
    result = TINShift()(input, tensor([[1, -2, 3, limits.min, limits.max]], dtype))
    (gradient,) = torch.autograd.grad(result, input, input.detach() * 10)
    assert result.view(3, 5).T.tolist() == [[0, 1, 2], [3, 0, 0], *[[0, 0, 0]] * 3]
    assert gradient.view(3, 5).T.tolist() == [[20, 30, 0], [0, 0, 10], *[[0, 0, 0]] * 3]


@every_real_backend
def test_gradcheck_of_the_shift(tensor):
    input = tensor(torch.randn(2, 4, 6, 2), torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        tin_shift, (input, tensor([[1, 0, -2], [-1, 3, 2]], torch.int32))
    )


@every_real_backend
@pytest.mark.parametrize("window", [(4, 4), (3, 6), (7, 2)])
def test_psa_mask_matches_its_definition(tensor, window):
    (rows, columns), height, width = window, 3, 5
    input, expected = (
        torch.randn(2, rows * columns, height, width),
        torch.zeros(2, 15, height, width),
    )
    for y, x, a, b in product(*map(range, (height, width, rows, columns))):
        other_y, other_x = y + a - (rows - 1) // 2, x + b - (columns - 1) // 2
        if 0 <= other_y < height and 0 <= other_x < width:
            expected[:, other_y * width + other_x, y, x] = input[:, a * columns + b, y, x]
    assert torch.equal(psa_mask(tensor(input), 0, window).cpu(), expected)
    assert torch.equal(psa_mask(tensor(input), 1, window).cpu().flatten(2), expected.flatten(2).mT)


@every_real_backend
@pytest.mark.parametrize(("name", "number"), [("collect", 0), ("distribute", 1)])
def test_the_psa_layer(tensor, name, number):
    input = tensor(torch.randn(4, 16, 8, 8)).requires_grad_()
    result = PSAMask(name, (4, 4))(input)
    assert result.shape == (4, 64, 8, 8)
    assert torch.equal(result, psa_mask(input, number, 4))
    assert torch.equal(result, psa_mask(input, name, 4))
    result.view(-1).sum().backward()
    assert input.grad.sum() == result.count_nonzero()


@requires_device("cuda")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("mode", ["collect", "distribute"])
@pytest.mark.parametrize(
    ("sides", "window"),
    [((1, 1), (3, 3)), ((23, 17), (45, 33)), ((2, 301), (3, 8)), ((3, 141), (2, 281))],
)
def test_psa_mask_with_rows_that_span_several_blocks(dtype, mode, sides, window):
    input = torch.randn(2, window[0] * window[1], *sides, device="cuda", dtype=dtype)
    upstream = torch.randn(2, sides[0] * sides[1], *sides, device="cuda", dtype=dtype)
    results = []
    for backend in "cuda", "python":
        with running_on(backend):
            result = psa_mask(input.requires_grad_(), mode, window)
            results.append((result, *torch.autograd.grad(result, input, upstream)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_psa_mistakes():
    with pytest.raises(ValueError, match="mask_size is None; expected an int"):
        PSAMask("collect")(torch.ones(1, 1, 1, 1))
    with pytest.raises(AssertionError, match="psa_type is 'gather'"):
        PSAMask("gather", 3)
    with pytest.raises(AssertionError, match=r"mh\*mw=9"):
        psa_mask(torch.ones(1, 8, 2, 2), 0, 3)


@requires_device("cuda")
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: psa_mask(x, 0, 9), (130, 81, 64, 64)),
        (lambda x: tin_shift(x, x.new_ones(len(x), 4, dtype=torch.int32)), (130, 8, 512, 4096)),
    ],
    ids=["psa_mask", "tin_shift"],
)
def test_more_than_2_to_the_31_elements(function, shape):
    input = torch.randn(shape, device="cuda", dtype=torch.half, requires_grad=True)
    with running_on("cuda"):
        every, alone = function(input), function(input[-1:])
        gradients = [torch.autograd.grad(x, input, x.detach())[0][-1] for x in (every, alone)]
    assert every.numel() > 2**31
    assert torch.equal(every[-1:], alone)
    assert torch.equal(*gradients)
