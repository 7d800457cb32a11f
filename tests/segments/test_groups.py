"""The reductions of groups and their softmax, against a loop over the groups."""

import pytest
import torch
from support import every_real_backend, on_threads

from cvops import scatter_reduce, scatter_softmax, segment_reduce, segment_softmax
from cvops.testing import assert_matches

NAN, INF = torch.nan, torch.inf
# The kernels treat a segment of up to 64 rows as short, and cut others at the multiples of 64.
SIZES = [0, 1, 64, 65, 0, 0, 3, 127, 128, 129, 63, 2, 0]
BEFORE, AFTER = 70, 3  # rows in no group
ROWS = BEFORE + sum(SIZES) + AFTER


def grouping(device, by_offsets):
    """Returns the argument, and each group's rows."""
    offsets = torch.tensor([BEFORE, *SIZES]).cumsum(0)
    index = torch.full((ROWS,), -1)
    index[BEFORE:-AFTER] = torch.arange(len(SIZES)).repeat_interleave(torch.tensor(SIZES))
    index = index if by_offsets else index[torch.randperm(ROWS)]
    members = [(index == group).nonzero()[:, 0].to(device) for group in range(len(SIZES))]
    return (offsets if by_offsets else index).to(device), members


def reduced(input, groups, by_offsets, reduce, dim, **options):
    if by_offsets:
        return segment_reduce(input, groups, reduce, dim, **options)
    return scatter_reduce(input, groups, reduce, len(SIZES), dim, **options)


def one_by_one(input, members, reduce, dim):
    def of_group(rows):
        part = input.index_select(dim, rows)
        if reduce == "sum" or not len(rows):
            return part.sum(dim)
        if reduce == "mean":
            return part.mean(dim) if part.is_floating_point() else part.sum(dim) // len(rows)
        return getattr(part, reduce)(dim).values

    return torch.stack([of_group(rows) for rows in members], dim).to(input.dtype)


def assert_same_step(actual, expected, input):
    upstream = torch.randn_like(expected)
    assert_matches(actual, expected)
    assert_matches(*(torch.autograd.grad(x, input, upstream)[0] for x in (actual, expected)))


either_form = pytest.mark.parametrize("by_offsets", [False, True], ids=["index", "offsets"])
every_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
SHAPES = ((ROWS,), 0), ((ROWS, 2, 10), 0), ((2, ROWS, 4), -2), ((3, 2, ROWS), 2)


@every_real_backend
@either_form
@every_reduction
def test_floats_along_any_axis(tensor, device, by_offsets, reduce):
    groups, members = grouping(device, by_offsets)
    for shape, dim in SHAPES:
        input = tensor(torch.randn(shape)).requires_grad_()
        actual = reduced(input, groups, by_offsets, reduce, dim)
        assert_same_step(actual, one_by_one(input, members, reduce, dim), input)


@every_real_backend
@either_form
@every_reduction
def test_integers_are_exact_in_their_own_dtype(tensor, device, by_offsets, reduce):
    groups, members = grouping(device, by_offsets)
    for dtype, low, high in (
        (torch.int64, -(2**55), 2**55),
        (torch.int32, -(2**31), 2**31),
        (torch.uint8, 0, 256),
    ):
        input = tensor(torch.randint(low, high, (ROWS, 3)), dtype)
        actual = reduced(input, groups, by_offsets, reduce, 0)
        assert_matches(actual, one_by_one(input, members, reduce, 0))


@every_real_backend
@either_form
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_the_first_tied_row_wins_and_gets_the_whole_gradient(tensor, device, by_offsets, reduce):
    groups, members = grouping(device, by_offsets)
    input = tensor(torch.randint(20, (ROWS, 4))).requires_grad_()
    values, winners = reduced(input, groups, by_offsets, reduce, 0, return_indices=True)
    expected = torch.zeros_like(input)
    for rows, value, winner in zip(members, values, winners):
        for channel in range(4):
            tied = rows[input[rows, channel] == value[channel]]
            assert winner[channel] == (tied[0] if len(rows) else -1)
            expected[tied[:1], channel] = 1
    assert torch.equal(torch.autograd.grad(values.sum(), input)[0], expected)
    of_integers = reduced(input.detach().int(), groups, by_offsets, reduce, 0, return_indices=True)
    assert torch.equal(of_integers[1], winners)


@every_real_backend
@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_nan_wins_and_an_infinity_is_a_value(tensor, repeats, reduce, sign):
    input = sign * tensor([INF, NAN, NAN, INF, -INF, -INF, -INF, 2]).repeat_interleave(repeats)
    offsets = tensor([0, 4, 6, 8], torch.int64) * repeats
    values, winners = segment_reduce(input, offsets, reduce, return_indices=True)
    torch.testing.assert_close(values, sign * tensor([NAN, -INF, 2]), equal_nan=True)
    assert (winners / repeats).tolist() == [1, 4, 7]


@every_real_backend
@pytest.mark.parametrize("size", [7, 300])
def test_a_mean_of_integers_is_exact_where_their_sum_would_overflow(tensor, size):
    times = torch.randint(2**62, 2**63 - 1, (size, 1)) * torch.tensor([1, -1])
    input = tensor(torch.cat([times, torch.full((size, 1), -(2**63))], 1), torch.int64)
    actual = segment_reduce(input, tensor([0, size], torch.int64), "mean")
    assert actual.tolist() == [[sum(column) // size for column in input.T.tolist()]]


@every_real_backend
def test_the_limits_of_int64_are_values(tensor):
    limits, index = torch.iinfo(torch.int64), tensor([0, 1], torch.int64)
    input = tensor(torch.tensor([limits.min, limits.max]), torch.int64)
    for reduce in "min", "max":
        values, winners = scatter_reduce(input, index, reduce, return_indices=True)
        assert torch.equal(values, input) and torch.equal(winners, index)


@every_real_backend
@either_form
def test_softmax_along_any_axis(tensor, device, by_offsets):
    groups, members = grouping(device, by_offsets)
    for shape, dim in SHAPES:
        input = tensor(torch.randn(shape) * 3 + 1000).requires_grad_()
        actual = (segment_softmax if by_offsets else scatter_softmax)(input, groups, dim=dim)
        expected = torch.zeros_like(input)
        for rows in members:
            expected = expected.index_add(dim, rows, input.index_select(dim, rows).softmax(dim))
        assert_same_step(actual, expected, input)


@every_real_backend
@pytest.mark.parametrize("repeats", [1, 200])
def test_softmax_of_non_finite_values_is_torchs(tensor, repeats):
    pairs = tensor([[-INF, -1e30], [-INF, -INF], [1, NAN], [INF, 1], [3e38, -3e38]])
    pairs = pairs.repeat_interleave(repeats, 1)
    actual = segment_softmax(pairs.flatten(), tensor(torch.arange(6) * 2 * repeats, torch.int32))
    torch.testing.assert_close(actual, pairs.softmax(1).flatten(), equal_nan=True)


@every_real_backend
def test_a_segment_that_needs_four_rounds_of_merging(tensor):
    rows = 64**3 + 100
    input, offsets = tensor(torch.ones(rows)), tensor([5, rows - 7, rows], torch.int64)
    assert segment_reduce(input, offsets).tolist() == [rows - 12, 7]
    input[rows - 9 :] = 2
    winners = segment_reduce(input, offsets, "max", return_indices=True)[1]
    assert winners.tolist() == [rows - 9, rows - 7]


@every_real_backend
@pytest.mark.parametrize("channels", [3, 200, 2052])
def test_a_few_large_groups_among_many_small_ones(tensor, channels):
    """On a GPU, the large ones compete for slots in shared memory, of which wide rows have none."""
    rows = 600_000 // channels
    index = torch.where(torch.rand(rows) < 0.8, torch.randint(12, (rows,)), torch.arange(rows))
    input = torch.randint(9, (rows, channels)).float()
    sums = torch.zeros_like(input).index_add_(0, index, input)
    means = sums / index.bincount(minlength=rows).clamp(min=1)[:, None]
    for reduce, expected in ("sum", sums), ("mean", means):
        actual = scatter_reduce(tensor(input), tensor(index, torch.int64), reduce, rows)
        assert_matches(actual, expected)


@every_real_backend
def test_a_mean_of_map_coordinates_keeps_its_digits(tensor):
    points = tensor(torch.rand(100_000, 3) + 500_000)
    index = tensor(torch.arange(100_000) % 100, torch.int64)
    expected = points.double().view(1000, 100, 3).mean(0)
    assert (scatter_reduce(points, index, "mean") - expected).abs().max() <= 1 / 16


@every_real_backend
def test_the_number_of_groups_follows_the_index(tensor):
    input = tensor([1, 2])
    assert scatter_reduce(input, tensor([2, -1], torch.int8)).tolist() == [0, 0, 1]
    assert scatter_reduce(input, tensor([-1, -1], torch.int64)).shape == (0,)
    values, winners = scatter_reduce(
        input[:0], tensor([], torch.int64), "max", 2, return_indices=True
    )
    assert values.tolist() == [0, 0] and winners.tolist() == [-1, -1]


@every_real_backend
def test_a_bad_index_or_offset_is_refused_or_shows_as_nan(tensor, device):
    """Every path is tried, since an accelerator must stay inside its tensors on each."""
    input = tensor(torch.randn(300, 4)).requires_grad_()
    index = tensor(torch.arange(300) % 3, torch.int64)
    index[5], index[200] = 2**40, -(2**40)
    offsets = tensor(torch.tensor([-(2**40), 250, 10, 2**40, 100]), torch.int64)
    calls = [lambda: scatter_softmax(input, index, 3), lambda: segment_softmax(input, offsets)]
    for reduce in "sum", "mean", "max":
        calls.append(lambda reduce=reduce: scatter_reduce(input, index, reduce, 3))
        calls.append(lambda reduce=reduce: segment_reduce(input, offsets, reduce))
    scatter_reduce(input, index.clamp(0, 2))  # The fixture demands that some kernel runs.
    for call in calls:
        if device == "cpu":
            with pytest.raises(ValueError, match=r"index has|offsets run"):
                call()
        else:
            result = call()
            result.sum().backward()
            assert result[0].isnan().all()


def test_only_an_extreme_has_a_position():
    with pytest.raises(ValueError, match="reduce is 'sum'; expected 'min' or 'max'"):
        segment_reduce(torch.ones(2), torch.tensor([0, 2]), return_indices=True)


def test_the_result_does_not_depend_on_the_number_of_threads():
    input, offsets = torch.randn(5000, 20), torch.tensor([0, 3, 4000, 5000])
    points, index = torch.randn(50_000, 3), torch.randint(-1, 1000, (50_000,))
    results = []
    for count in 1, 3:
        with on_threads(count):
            results.append([segment_reduce(input, offsets), segment_softmax(input, offsets)])
            results[-1].append(scatter_reduce(points, index, "mean"))
    torch.testing.assert_close(*results, rtol=0, atol=0)
