"""Exporting a `Model` to ONNX, and running it."""

import pytest
import torch
from support import needs_torch

from cvops import library_path

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

by_either_exporter = pytest.mark.parametrize(
    "dynamo",
    [False, pytest.param(True, marks=needs_torch("2.9", "the dynamo exporter is a preview"))],
    ids=["torchscript", "dynamo"],
)


def export(model, dynamo, path, dynamic=True, opset=19):
    """Writes the model's file, and returns the names of its inputs."""
    names = [f"input{i}" for i in model.places]
    if dynamo:
        shapes = model.dynamic_shapes() if dynamic else None
        options = {"dynamo": True, "dynamic_shapes": shapes, "verbose": False}
    else:
        axes = {name: {0: axis} for name, axis in zip(names, model.axes) if axis and dynamic}
        options = {"dynamic_axes": axes, "opset_version": opset}
        options |= {"dynamo": False} if torch.__version__ >= "2.5" else {}
    torch.onnx.export(model.eval(), (model.inputs,), str(path), input_names=names, **options)
    onnx.checker.check_model(path)
    return names


def as_onnx(model, dynamo, path, dynamic=True, opset=19, has_nodes=False):
    """Exports the model, and returns it as a function that onnxruntime runs.

    `has_nodes` says whether the model must have some of cvops' nodes, or is None if it may.
    """
    names = export(model, dynamo, path, dynamic, opset)
    assert has_nodes in (None, any(node.domain for node in onnx.load(path).graph.node))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    if has_nodes is not False:
        settings.register_custom_ops_library(library_path("onnxruntime"))
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feeds = {
            x.name: tensors[names.index(x.name)].numpy(force=True) for x in session.get_inputs()
        }
        results = tuple(map(torch.from_numpy, session.run(None, feeds)))
        return results if len(results) > 1 else results[0]

    return run
