"""Every op leaves Python, with a dynamic batch and box count: by torch.export, and as ONNX."""

import pytest
import torch
from models import PLANNED, Model, model_of
from onnx_models import as_onnx, by_either_exporter
from support import (
    RECORDS,
    every_real_device,
    kind_of,
    needs_native,
    needs_torch,
    one_of_each_kind,
    only_if,
    running_on,
    slow,
    some,
)

from cvops import BackendError, batched_nms, roi_pool
from cvops.registry.declaration import as_tuple
from cvops.testing import Sample, assert_matches, op_records


@every_real_device
def test_a_saved_program_runs_in_a_new_process(device, tmp_path, run_python, request):
    of_each_kind = {kind_of(record): record for record in RECORDS.values()}.values()
    records = {x.op: x for x in (RECORDS.values() if request.config.option.slow else of_each_kind)}
    for op, record in records.items():
        model = model_of(record, record.smooth()[0], device)
        shapes = model.dynamic_shapes()
        program = torch.export.export(model, (model.inputs,), dynamic_shapes=shapes, strict=False)
        if torch.__version__ >= "2.7":  # which stopped decomposing the public operator
            assert getattr(torch.ops.cvops, op).default in [n.target for n in program.graph.nodes]
        torch.export.save(program, tmp_path / f"{op}.pt2")
        calls = [(inputs, model(inputs)) for inputs in (model.inputs, model.longer())]
        torch.save(calls, tmp_path / f"{op}.pt")
    result = run_python("""
        import pathlib, torch, cvops
        for path in sorted(pathlib.Path().glob("*.pt2")):
            module = torch.export.load(path).module()
            for inputs, expected in torch.load(path.with_suffix(".pt"), weights_only=True):
                torch.testing.assert_close(module(inputs), expected, rtol=0, atol=0)
            print(path.stem)
    """)
    assert result.stdout.split() == sorted(records)


@needs_torch("2.9", "most views need to know whether a size is 0 or 1")
@one_of_each_kind
def test_the_number_of_items_may_depend_on_the_data(record):
    """As when suppression hands its boxes to RoI align."""
    inner = model_of(record, record.smooth()[0])

    class Choosing(torch.nn.Module):
        def forward(self, wanted, *tensors):
            items, pairs = wanted.nonzero()[:, 0], zip(tensors, inner.axes)
            return inner([x[items] if axis == "items" else x for x, axis in pairs])

    inputs = inner.longer()
    every = torch.ones(len(inputs[inner.axes.index("items")]), dtype=torch.bool)
    exported = torch.export.export(Choosing(), (every, *inputs)).module()
    for wanted in every, every.cumsum(0) > 2:
        expected = Choosing()(wanted, *inputs)
        torch.testing.assert_close(exported(wanted, *inputs), expected, rtol=0, atol=0)


@needs_torch("2.7", "exporting decomposes the public operator")
@one_of_each_kind
@needs_native
def test_a_decomposed_program_still_chooses_when_it_runs(record):
    model = model_of(record, record.smooth()[0])
    program = torch.export.export(model, (model.inputs,), strict=False).run_decompositions()
    (call,) = (node for node in program.graph.nodes if str(node.target).startswith("cvops."))
    assert call.args[-1] == "auto"
    for backend in "cpu", "python":
        with running_on(backend):
            torch.testing.assert_close(
                program.module()(model.inputs), model(model.inputs), rtol=0, atol=0
            )


def assert_refused(message, *export_arguments, **options):
    """The dynamo exporter wraps the error in its own."""
    with pytest.raises((BackendError, torch.onnx.errors.OnnxExporterError), match=message):
        as_onnx(*export_arguments, **options)


def is_worth_its_time(record, dynamo, slow):
    """The dynamo exporter takes seconds an op."""
    return slow or not dynamo or record.op == "roi_align"


@every_real_device
@by_either_exporter
@only_if(is_worth_its_time)
@only_if(lambda record: record.has_onnx_form or record.op not in PLANNED)  # see test_onnx_nodes.py
def test_onnxruntime_agrees_at_any_size_or_the_op_is_refused_by_name(
    record, device, dynamo, tmp_path
):
    model, path = model_of(record, record.smooth()[0], device), tmp_path / "model.onnx"
    if not record.has_onnx_form:
        return assert_refused(f"{record.op} cannot be exported to ONNX: ", model, dynamo, path)
    for x in model.inputs:
        x.requires_grad_(x.is_floating_point() and bool(record.differentiable))
    run = as_onnx(model, dynamo, path)
    for inputs in model.inputs, model.longer(), model.with_items(1), model.with_items(0):
        for pair in zip(as_tuple(run(*inputs)), as_tuple(model(inputs)), strict=True):
            assert_matches(*pair, f"{len(inputs[-1])} items")


@every_real_device
@only_if(lambda record, device: record.has_onnx_form and device != "cpu")
def test_constants_on_an_accelerator_export(record, device, tmp_path):
    """The TorchScript exporter folds them with constants of its own, which are on the CPU."""
    first, *constants = record.arguments(record.smooth()[0], device, torch.float32)
    model = Model(lambda x: record.function(x, *constants), [first], [None])
    run = as_onnx(model, False, tmp_path / "model.onnx", dynamic=False)
    for pair in zip(as_tuple(run(first)), as_tuple(model([first])), strict=True):
        assert_matches(*pair)


@by_either_exporter
@only_if(lambda record, slow: (slow and record.has_onnx_form) or record.op == "roi_align_rotated")
@only_if(is_worth_its_time)
def test_float64_exports_to_what_onnxruntime_has(record, dynamo, tmp_path):
    """Operators that it has only in float32 are worked out in that."""
    model = model_of(record, record.smooth()[0], dtype=torch.float64)
    results = as_onnx(model, dynamo, tmp_path / "model.onnx")(*model.inputs)
    for result, expected in zip(as_tuple(results), as_tuple(model(model.inputs)), strict=True):
        assert result.dtype == expected.dtype
        assert_matches(result.float(), expected.float())


@every_real_device
@by_either_exporter
@only_if(lambda dynamo, slow: slow or not dynamo)
def test_the_largest_sample_exports(device, dynamo, tmp_path):
    record = RECORDS["roi_align"]
    *args, _, aligned = record.smooth()[0].args
    model = model_of(record, Sample("max", (*args, "max", aligned)), device)
    run = as_onnx(model, dynamo, tmp_path / "model.onnx")
    for inputs in model.inputs, model.with_items(1), model.with_items(0):
        assert_matches(run(*inputs), model(inputs))


@slow
@pytest.mark.parametrize(
    "op",
    [
        "roi_align",
        "roi_pool",
        "roi_pool_rounded",
        "ps_roi_align",
        "ps_roi_pool",
        "deform_conv",
        "upfirdn2d",
        "bias_act",
        "nms",
    ],
)
def test_every_option_reaches_onnx(op, tmp_path):
    record = op_records()[op]
    for sample in some(record.samples()):
        model, path = model_of(record, sample), tmp_path / "model.onnx"
        is_adaptive_max = op == "roi_align" and sample.args[5] == "max" and sample.args[4] <= 0
        needs_a_node = is_adaptive_max or (op == "nms" and sample.args[3] < 0)
        run = as_onnx(model, False, path, dynamic=False, has_nodes=needs_a_node)
        # onnxruntime adds up a bin's samples one by one, and its error grows as their root.
        slack = 2**8 * torch.finfo().eps if "huge bins" in sample.name else 0
        assert_matches(run(*model.inputs), model(model.inputs), sample.name, slack)


def test_an_exported_roi_pool_keeps_nan_at_an_old_opset(tmp_path):
    input = torch.tensor([[[[-torch.inf, -3, -4, torch.nan]]]])
    model = Model(roi_pool, (input, torch.tensor([[0, 0.5, 0, 4.5, 0]]), (1, 4)), [None] * 3)
    run = as_onnx(model, False, tmp_path / "model.onnx", opset=11)
    assert run(*model.inputs).nan_to_num(7).flatten().tolist() == [-3, -3, 7, 0]


def test_an_opset_that_is_too_old_is_named(tmp_path):
    record = op_records()["deform_conv"]
    model, message = model_of(record, record.smooth()[0]), "DeformConv.* opset_version=19"
    assert_refused(message, model, False, tmp_path / "model.onnx", opset=17)


@by_either_exporter
@only_if(lambda dynamo, slow: slow or not dynamo)
def test_a_head_goes_on_with_the_boxes_that_stay(dynamo, tmp_path):
    def head(boxes, scores, classes):
        return batched_nms(boxes, scores, classes, {"iou_threshold": 0.3, "max_num": 25})[0] * 2

    corners = torch.rand(40, 2) * 9
    args = torch.cat([corners, corners + 5], 1), torch.rand(40), torch.randint(3, (40,)) * 2**40
    model = Model(head, args, ["boxes"] * 3)
    run = as_onnx(model, dynamo, tmp_path / "model.onnx")
    for inputs in args, (*args[:2], torch.arange(40)), [x[:7] for x in args], [x[:0] for x in args]:
        assert torch.equal(run(*inputs), head(*inputs))
