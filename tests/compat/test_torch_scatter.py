"""The stand-in for torch_scatter. The expected values are those of release 2.1.2 on the CPU."""

import itertools

import pytest
import torch
from support import every_real_backend

from cvops.compat import is_stand_in

NAN, INF, LONG = torch.nan, torch.inf, torch.int64


@pytest.fixture
def ts(project):
    package = project.run("import torch_scatter").torch_scatter
    if not is_stand_in(package):
        pytest.skip("torch_scatter is installed")
    return package


def element_by_element(src, index, dim, size, reduce):
    """Returns the results and the winners' positions, for an index of the shape of `src`."""
    shape = [size if axis == dim else x for axis, x in enumerate(src.shape)]
    results, positions = src.new_zeros(shape), torch.full(shape, src.shape[dim])
    for place in itertools.product(*map(range, shape)):
        line = (*place[:dim], slice(None), *place[dim + 1 :])
        rows = (index[line] == place[dim]).nonzero()[:, 0]
        if len(rows):
            results[place] = getattr(src[line][rows], reduce)()
            positions[place] = rows[src[line][rows].argmax()]
    return results, positions


@every_real_backend
@pytest.mark.parametrize("shape", [(5,), (1,), (2, 5), (2, 5, 3), (1, 5, 3), (2, 1, 3)], ids=str)
def test_an_index_broadcasts(ts, tensor, shape):
    src, index = tensor(torch.randn(2, 5, 3)), tensor(torch.randint(4, shape), LONG)
    full = ts.utils.broadcast(index, src, 1)
    for reduce in "sum", "mean", "min", "max":
        expected, positions = element_by_element(src.cpu(), full.cpu(), 1, 4, reduce)
        actual = ts.scatter(src, index, 1, dim_size=torch.tensor(4), reduce=reduce)
        torch.testing.assert_close(actual.cpu(), expected)
    assert torch.equal(ts.scatter_max(src, index, -2, dim_size=4)[1].cpu(), positions)
    powers = src.exp() / ts.scatter_sum(src.exp(), index, 1).gather(1, full)
    torch.testing.assert_close(ts.scatter_softmax(src, index, 1), powers)
    torch.testing.assert_close(ts.scatter_log_softmax(src, index, 1), powers.log())


def test_an_index_out_of_range_does_not_reach_another_rows_groups(ts):
    with pytest.raises(ValueError, match="index has"):
        ts.scatter_max(torch.ones(2, 2), torch.tensor([[0, 2], [0, 1]]), dim_size=2)


@every_real_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_an_extreme_passes_over_nan_and_the_lowest_values(ts, tensor, dtype, reduce, sign):
    lowest = torch.finfo(dtype).min
    src = (sign * tensor([NAN, 3, 3, NAN, -INF, lowest], dtype)).requires_grad_()
    values, positions = getattr(ts, f"scatter_{reduce}")(src, tensor([0, 0, 0, 2, 3, 3], LONG))
    assert (sign * values).tolist() == [3, 0, 0, 0] and positions.tolist() == [1, 6, 6, 6]
    assert torch.autograd.grad(values.sum(), src)[0].tolist() == [0, 1, 0, 0, 0, 0]
    values = ts.segment_csr(src, tensor([0, 3, 3, 4, 6], LONG), reduce=reduce)
    assert (sign * values).tolist() == [3, 0, lowest, lowest]


@every_real_backend
def test_integers(ts, tensor):
    src, index = tensor([-3, -4, 5], torch.int32), tensor([0, 0, 1], LONG)
    assert ts.scatter_mean(src, index).tolist() == [-4, 5]
    assert ts.segment_mean_coo(src, index).tolist() == [-3, 5]
    assert ts.segment_mean_csr(src, tensor([0, 2, 3], LONG)).tolist() == [-3, 5]
    assert ts.scatter_mul(src, index, dim_size=3).tolist() == [12, 5, 1]
    assert ts.scatter_min(tensor([255, 255, 7], torch.uint8), index)[0].tolist() == [0, 7]
    assert ts.scatter_add(src < 0, index).tolist() == [True, False]


@every_real_backend
def test_out(ts, tensor):
    src, index, indptr = tensor([1, 5, 2]), tensor([0, 0, 1], LONG), tensor([0, 2, 3, 3], LONG)
    expected = {"sum": [10, 6, 4], "mean": [5, 6, 4], "mul": [20, 8, 4], "min": [1, 2, 4]}
    for reduce, values in expected.items():
        out = tensor([4, 4, 4])
        assert ts.scatter(src, index, out=out, reduce=reduce) is out and out.tolist() == values
    values, positions = ts.scatter_max(src, index, out=tensor([4, 4, -4]))
    assert values.tolist() == [5, 4, -4] and positions.tolist() == [1, 3, 3]
    assert ts.segment_csr(src, indptr, out) is out and out.tolist() == [6, 2, 0]
    assert ts.gather_csr(out, indptr, tensor([9, 9, 9, 9])).tolist() == [6, 6, 2, 9]


@every_real_backend
def test_each_row_may_have_its_own_segments(ts, tensor):
    src, indptr = tensor([[1, 2, 3], [4, 6, 5]]), tensor([[0, 1, 3], [1, 1, 3]], LONG)
    values, positions = ts.segment_max_csr(src, indptr)
    assert values.tolist() == [[1, 3], [0, 6]] and positions.tolist() == [[0, 2], [3, 1]]
    assert ts.segment_csr(src, indptr[:1], reduce="mean").tolist() == [[1, 2.5], [4, 5.5]]
    assert ts.gather_csr(values, indptr).tolist() == [[1, 3, 3], [0, 6, 6]]
    assert ts.gather_coo(values, tensor([[0, 0], [0, 1]], LONG)).tolist() == [[1, 1], [0, 6]]


@every_real_backend
def test_logsumexp_and_std(ts, tensor):
    src, index = tensor([1, 3, 8, -100]), tensor([0, 0, 0, 2], LONG)
    expected = tensor([src[:3].logsumexp(0).item(), 0, -100])
    torch.testing.assert_close(ts.scatter_logsumexp(src, index), expected)
    for unbiased in True, False:
        expected = tensor([src[:3].std(unbiased=unbiased).item(), 0, 0])
        torch.testing.assert_close(ts.scatter_std(src, index, unbiased=unbiased), expected)


def test_importing_a_submodule_does_not_hide_the_function_of_its_name(ts, project):
    program = project.run("""
        from torch_scatter.scatter import scatter_mean
        from torch_scatter.segment_csr import gather_csr
        from torch_scatter.composite.softmax import scatter_softmax
        from torch_scatter import *
    """)
    assert callable(program.scatter) and callable(ts.segment_csr)
    assert program.scatter_mean is ts.scatter_mean and ts.__version__ == "2.1.2"


OPTIONAL_IMPORT = """
    try:
        import torch_scatter
        WITH_TORCH_SCATTER = True
    except ImportError:
        torch_scatter, WITH_TORCH_SCATTER = object, False
"""


def test_torch_geometric_keeps_its_own_reductions(ts, project):
    project.write("torch_geometric.typing", OPTIONAL_IMPORT)
    typing = project.run("from torch_geometric import typing").typing
    assert not typing.WITH_TORCH_SCATTER and typing.torch_scatter is object


def test_torch_geometric_keeps_an_installed_torch_scatter(project):
    project.write("torch_scatter", "")
    project.write("torch_geometric.typing", OPTIONAL_IMPORT)
    typing = project.run("from torch_geometric import typing").typing
    assert typing.WITH_TORCH_SCATTER and not is_stand_in(typing.torch_scatter)
