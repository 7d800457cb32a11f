"""Every op that has a plan runs in onnxruntime, as a node in the domain `cvops`."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from models import PLANNED, Model, model_of
from onnx_models import as_onnx, by_either_exporter, export, onnx, onnxruntime
from support import RECORDS, assert_all_match, every_real_device, only_if, some

import cvops
from cvops.backends.onnx.nodes import inputs_and_attributes, plans
from cvops.registry.declaration import as_tuple

# For each model and each of its feeds, this stores the outputs or the message of the error.
WITHOUT_TORCH = """
    import pickle, sys, onnxruntime
    library, jobs = pickle.load(open("jobs.pickle", "rb"))
    onnxruntime.set_default_logger_severity(4)
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(library)
    settings.intra_op_num_threads, settings.log_severity_level = 2, 4
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")

    def outcome(session, feeds):
        try:
            return session.run(None, feeds)
        except Exception as error:
            return str(error)

    outcomes = []
    for name, model, every_feed in jobs:
        print(name, flush=True)
        session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
        outcomes.append([outcome(session, feeds) for feeds in every_feed])
    assert "torch" not in sys.modules
    pickle.dump(outcomes, open("outcomes.pickle", "wb"))
"""


@pytest.fixture
def check_without_torch(tmp_path, run_python):
    """Takes (op, name, model, [(feeds, outputs), ...]), where no outputs stand for a refusal."""

    def check(jobs):
        sent = [(f"{op}, {name}", model, [x for x, _ in runs]) for op, name, model, runs in jobs]
        (tmp_path / "jobs.pickle").write_bytes(
            pickle.dumps((cvops.library_path("onnxruntime"), some(sent)))
        )
        run_python(WITHOUT_TORCH)
        outcomes, failures = pickle.loads((tmp_path / "outcomes.pickle").read_bytes()), []
        for (op, name, _, runs), results in zip(jobs, outcomes, strict=True):
            for number, ((_, expected), result) in enumerate(zip(runs, results, strict=True)):
                try:
                    assert_outcome(op, result, expected)
                except AssertionError as error:
                    failures.append(f"{op}, {name}, run {number}: {error}")
        assert not failures, "\n".join(failures)

    return check


def assert_outcome(op, result, expected):
    if expected is None:
        assert isinstance(result, str) and f" {op}: " in result
    else:
        assert not isinstance(result, str), result
        assert_all_match([torch.from_numpy(x) for x in result], expected)


def outputs_of(function, *args):
    try:
        return as_tuple(function(*args))
    except ValueError:
        return None


@every_real_device
@by_either_exporter
@only_if(lambda dynamo, slow: slow or not dynamo)
def test_an_exported_node_matches_eager_at_any_size(device, dynamo, tmp_path, check_without_torch):
    jobs, path = [], tmp_path / "model.onnx"
    for op in PLANNED:
        record = RECORDS[op]
        model = model_of(record, record.smooth()[0], device)
        with cvops.use_onnx_nodes() if record.has_onnx_form else nullcontext():
            names = export(model, dynamo, path)
        exported = onnx.load(path)
        assert [(x.domain, x.op_type) for x in exported.graph.node if x.domain] == [("cvops", op)]
        runs = []
        for inputs in model.inputs, model.longer(), model.with_items(1), model.with_items(0):
            inputs = [x.cpu() for x in inputs]
            runs.append((dict(zip(names, (x.numpy() for x in inputs))), outputs_of(model, inputs)))
        assert runs[0][1] is not None
        jobs.append((op, "exported", exported.SerializeToString(), runs))
    check_without_torch(jobs)


def one_node(op, inputs, attributes, dtypes):
    """Returns a model of one node, whose inputs may have any shapes, and its feeds."""
    helper = onnx.helper
    names = ["" if x is None else f"input{i}" for i, x in enumerate(inputs)]
    feeds = {name: x.contiguous().numpy() for name, x in zip(names, inputs) if name}
    outputs = {f"output{i}": torch.empty(0, dtype=x).numpy() for i, x in enumerate(dtypes)}
    declared = [
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in arrays.items()
        ]
        for arrays in (feeds, outputs)
    ]
    node = helper.make_node(op, names, outputs, domain="cvops", **attributes)
    graph = helper.make_graph([node], op, *declared)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("cvops", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString(), feeds


def with_options_as_inputs(op, args):
    """The exporter makes an input of each option that it finds to be a tensor."""

    def computed(kind, arg):
        if arg is None or not kind.startswith(("int", "float")):
            return arg
        dtype = torch.int64 if kind.startswith("int") else torch.float64
        return torch.tensor(arg, dtype=dtype)

    return [computed(kind, arg) for (_, kind), arg in zip(plans()[op].parameters, args)]


def job_for(op, name, args, expected, dtypes=None):
    arguments = inputs_and_attributes(plans()[op].parameters, args)
    model, feeds = one_node(op, *arguments, dtypes or [x.dtype for x in expected])
    return op, name, model, [(feeds, expected)]


def test_the_cases_on_record(check_without_torch, request):
    """Each case needs a session, so the default run takes a few. test_plans.py takes them all."""
    jobs, is_slow = [], request.config.option.slow
    few = slice(None if is_slow else 1)
    for op in PLANNED:
        record, operator = RECORDS[op], getattr(torch.ops.cvops, op)
        samples = [*record.empty()[few], *(record.samples() if is_slow else ())]
        cases = [(x.name, record.arguments(x)) for x in samples]
        for dtype in torch.float64, torch.float16:
            cases.append((dtype, record.arguments(record.smooth()[1], dtype=dtype)))
        jobs += [job_for(op, name, args, as_tuple(operator(*args))) for name, args in cases]

        good = record.arguments(record.smooth()[1])
        expected = as_tuple(operator(*good))
        jobs.append(job_for(op, "computed options", with_options_as_inputs(op, good), expected))
        for case in *record.invalid()[few], *record.bad_values()[few]:
            args = record.arguments(case)
            # NumPy has no bfloat16, and ONNX no empty attribute.
            if not any(x == () or getattr(x, "dtype", None) == torch.bfloat16 for x in args):
                dtypes = [x.dtype for x in expected]
                jobs.append(job_for(op, case.name, args, None, dtypes))
    check_without_torch(jobs)


# ---- The host, on one op


def session_of(model, threads=1):
    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(cvops.library_path("onnxruntime"))
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


ROI_ALIGN = {
    **{"output_size": [2, 3], "spatial_scale": "0.1", "sampling_ratio": 2},
    **{"pool_mode": "avg", "aligned": 1},
}


def roi_inputs(channels=3, count=4):
    rois = torch.nn.functional.pad(torch.rand(count, 4).cumsum(1) * 30, (1, 0))
    return torch.rand(1, channels, 12, 12), rois


@pytest.mark.parametrize(
    ("changes", "options", "dtypes", "message"),
    [
        ({"aligned": None}, [], None, "has no attribute aligned of type int"),
        ({"spatial_scale": 0.5}, [], None, "has no attribute spatial_scale of type string"),
        ({"output_size": 2}, [], None, "has no attribute output_size of type ints"),
        ({"output_size": [2] * 99}, [], None, "output_size has 99 items"),
        ({"spatial_scale": "0.5x"}, [], None, "spatial_scale is '0.5x'; expected numbers"),
        ({"spatial_scale": "none"}, [], None, "spatial_scale has 0 items"),
        ({}, [torch.tensor([2, 3])], None, "output_size is both an attribute and an input"),
        ({"output_size": None}, [torch.ones(2)], None, "output_size must be .* int64"),
        ({"output_size": None}, [torch.ones(99).long()], None, "output_size has 99 items"),
        ({}, [], [torch.float16], "the graph declares .* as float16; expected float32"),
        ({}, [], [torch.float32] * 2, "the node has 2 outputs; expected 1"),
    ],
)
def test_a_malformed_node_is_refused(changes, options, dtypes, message):
    inputs, attributes = [*roi_inputs(), *options], ROI_ALIGN | changes
    model, feeds = one_node("roi_align", inputs, attributes, dtypes or [torch.float32])
    with pytest.raises(Exception, match=f"roi_align: .*{message}"):
        session_of(model).run(None, feeds)


def test_a_number_keeps_all_of_its_bits(tmp_path):
    inputs = [x.double() for x in roi_inputs()]
    model = Model(cvops.roi_align, (*inputs, (2, 3), 1 / 7, 2), [None] * 5)
    with cvops.use_onnx_nodes():
        run = as_onnx(model, False, tmp_path / "model.onnx", has_nodes=True)
    assert_all_match([run(*inputs)], [model(inputs)])


def test_an_output_may_be_bound_to_any_address():
    inputs = roi_inputs(channels=32)
    model, feeds = one_node("roi_align", inputs, ROI_ALIGN, [torch.float32])
    session, expected = session_of(model), cvops.roi_align(*inputs, (2, 3), 0.1, 2)
    binding, memory = session.io_binding(), torch.zeros(expected.numel() + 2)
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("output0", "cpu", 0, np.float32, expected.shape, memory[1:].data_ptr())
    session.run_with_iobinding(binding)
    assert_all_match([memory], [torch.nn.functional.pad(expected.flatten(), (1, 1))])


def test_threads_share_a_session_and_its_pool():
    model, _ = one_node("roi_align", roi_inputs(), ROI_ALIGN, [torch.float32])
    session, calls = session_of(model, threads=3), [roi_inputs(64, 200 + i) for i in range(6)]

    def run(inputs):
        feeds = {f"input{i}": x.numpy() for i, x in enumerate(inputs)}
        return torch.from_numpy(session.run(None, feeds)[0])

    with ThreadPoolExecutor(3) as pool:
        assert_all_match(pool.map(run, calls), [cvops.roi_align(*x, (2, 3), 0.1, 2) for x in calls])


# ---- Sizes that the graph computes


@by_either_exporter
def test_sizes_flow_into_nodes_and_out_of_them(dynamo, tmp_path):
    def head(features, boxes, scores):
        kept = cvops.nms_rotated(boxes, scores, 0.1)[1]
        rois = torch.nn.functional.pad(boxes[kept], (1, 0))
        pooled = cvops.roi_align_rotated(features[None], rois, (features.shape[0], 2), 1.0, 0)
        return pooled.sum((1, 3)) + torch.arange(kept.shape[0])[:, None]

    def inputs(channels, boxes):
        return torch.rand(channels, 9, 9), torch.rand(boxes, 5) * 6 + 1, torch.rand(boxes)

    model = Model(head, inputs(3, 20), ["channels", "boxes", "boxes"])
    run = as_onnx(model, dynamo, tmp_path / "model.onnx", has_nodes=True)
    for args in inputs(3, 20), inputs(5, 50), inputs(2, 0):
        assert_all_match([run(*args)], [head(*args)])
