"""Every op, on drawn shapes, strides, dtypes and options. `--examples` sets how many."""

from contextlib import closing

import torch
from hypothesis import HealthCheck, assume, given, note, seed, settings
from hypothesis import strategies as st
from support import (
    LAYOUTS,
    dtypes_of,
    every_real_backend,
    map_tensors,
    only_if,
    running_on,
    runs_on,
    split_inputs,
    triton_refuses,
    variants_of,
)

from cvops.testing import Sample, assert_matches
from cvops.testing.devices import backends_for
from cvops.testing.records.core._inputs import channels_last


def dense(x):
    return x


def maps_channels_last(x):
    return channels_last(x) if x.dim() > 2 else x


def padded_rows(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]] if x.dim() else x


layouts = st.sampled_from([dense, maps_channels_last, padded_rows, *LAYOUTS])


def results(record, args, wanted, upstream_layout):
    """The op's results, and the gradients of the inputs that are wanted."""
    function, inputs = split_inputs(record, args)
    inputs = [x.requires_grad_(want) for x, want in zip(inputs, wanted)]
    result = function(*inputs)
    if not (leaves := [x for x in inputs if x.requires_grad]):
        return [result] if isinstance(result, torch.Tensor) else result
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    return [result, *torch.autograd.grad(result, leaves, upstream_layout(upstream))]


def is_best(record, device, backend):
    return backend == next(name for name in backends_for(device) if runs_on(record, name))


@every_real_backend
@only_if(lambda record, device, backend: backend == "triton" or is_best(record, device, backend))
def test_agrees_with_the_python_backend(record, device, backend, request):
    options, checked = request.config.option, []
    examples = options.examples or (25 if options.slow else 8)

    @seed(0)
    @settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    @given(st.data(), st.sampled_from(dtypes_of(device, backend)), st.booleans())
    def check(data, dtype, wide_geometry):
        sample = Sample("drawn", record.draw(data.draw(st.randoms(use_true_random=False))))
        assume(not triton_refuses(record, sample, backend))
        geometry = torch.promote_types(dtype, torch.float32) if wide_geometry else dtype
        note(map_tensors(lambda x: x.shape, sample.args))
        wanted = [not data.draw(st.booleans()) for _ in record.differentiable_in(sample.args)]
        with running_on("python"):
            args = record.arguments(sample, "cpu", dtype, geometry)
            expected = results(record, args, wanted, dense)

        args = map_tensors(lambda x: data.draw(layouts)(x.to(device)), args)
        upstream_layout = data.draw(layouts)
        with running_on(backend), closing(variants_of(backend, dtype)) as variants:
            for variant in variants:
                actual = results(record, args, wanted, upstream_layout)
                for i, pair in enumerate(zip(actual, expected, strict=True)):
                    # Inputs are of order 1, and a tiny result may be all cancellation.
                    assert_matches(*pair, f"{variant}, output {i}", record.slack(args), scale=1)
        if args[0].is_contiguous():  # whatever the strides of its axes of length 1
            assert all(each.is_contiguous() for each in actual[:1])
        checked.append(dtype)

    check()
    assert len(checked) >= examples
