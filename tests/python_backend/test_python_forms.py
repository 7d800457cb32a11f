"""The Python backend's eager forms against its definitions, on the routes of other devices too."""

from unittest import mock

import pytest
import torch
from support import RECORDS, assert_all_match, every_real_device, only_if, running_on

from cvops.backends.python.core import _fused, _rows
from cvops.testing import Sample, results_of
from cvops.testing.records.attention.multi_scale_deform_attn import PYRAMID, make_arguments

pytestmark = every_real_device

# Each has what to replace in `_rows`, and the function that must then run.
ROUTES = {
    "fused": ({}, "embedding_bag_dots"),
    "in chunks": (
        {"_MOST_ENTRIES": 100, "_CHUNK": 100, "_is_large": lambda *_: False},
        "embedding_bag_dots",
    ),
    "without embedding_bag": (
        {"_has_embedding_bag": lambda _: False, "_CHUNK": 100},
        "_dots_by_columns",
    ),
    "large": (
        {"_is_large": lambda *_: True, "_PIECE": 3, "_MOST_ENTRIES": 999},
        "_scatter_by_sorting",
    ),
}


def by_definition(record, args):
    with running_on("python"), mock.patch.object(_fused, "is_eager", return_value=False):
        return results_of(record, args)


@only_if(lambda record: record.differentiable)
def test_eager_calls_give_the_definitions_results(record, device):
    for sample in record.smooth():
        args = record.arguments(sample, device)
        with running_on("python"):
            assert_all_match(results_of(record, args), by_definition(record, args))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("channels", [33, 96, 128])
def test_every_route_of_a_weighted_sum(device, route, channels):
    record, (changes, proof) = RECORDS["ms_deform_attn"], ROUTES[route]
    sample = Sample("", make_arguments(2, [(4, 3), (2, 2)], 40, heads=2, channels=channels))
    args, spy = record.arguments(sample, device), mock.Mock(wraps=getattr(_rows, proof))
    with running_on("python"), mock.patch.multiple(_rows, **changes, **{proof: spy}):
        results = results_of(record, args)
    assert spy.called
    assert_all_match(results, by_definition(record, args))


def test_attention_saves_no_gathered_pixels(device):
    record, saved = RECORDS["ms_deform_attn"], {}
    args = record.arguments(Sample("", make_arguments(1, PYRAMID, None, channels=64)), device)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with running_on("python"), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        results_of(record, args)
    one_corner_of_each_point = args[4].nbytes * 64
    assert 0 < sum(saved.values()) < one_corner_of_each_point
