"""Runs one ONNX operator on onnxruntime's CPU kernels, as a rival. It has no backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cvops.tools.workloads import Function


def operator(name: str, **attributes: Any) -> Function:
    import onnxruntime
    from onnx import helper

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads would spin, and slow whatever is timed next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = None

    def run(*tensors: Tensor) -> Tensor:
        nonlocal session
        if not tensors[0].is_cpu or tensors[0].dtype != torch.float32:
            raise RuntimeError("it is timed in float32 on the CPU only")
        feeds = {f"in{i}": tensor.detach().numpy() for i, tensor in enumerate(tensors)}
        if session is None:
            types = {key: helper.np_dtype_to_tensor_dtype(x.dtype) for key, x in feeds.items()}
            graph = helper.make_graph(
                [helper.make_node(name, list(feeds), ["out"], **attributes)],
                name,
                [
                    helper.make_tensor_value_info(key, types[key], x.shape)
                    for key, x in feeds.items()
                ],
                [helper.make_empty_tensor_value_info("out")],
            )
            opsets = [helper.make_opsetid("", 19)]
            model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return torch.from_numpy(session.run(None, feeds)[0])

    return run
