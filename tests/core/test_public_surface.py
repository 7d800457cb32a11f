"""What users' programs are written against. data/public_surface.txt may grow, but never change."""

import importlib
import inspect
from pathlib import Path

import torch

from cvops.registry import operators

MODULES = [
    "cvops",
    "cvops.compat.dcnv2",
    "cvops.compat.stylegan2",
    "cvops.compat.mmcv",
    "cvops.compat.transformers",
]


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def public_surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if not isinstance(item, type):
                yield f"{path}{bare_signature(item)}"
            elif issubclass(item, torch.nn.Module):
                yield f"{path}{bare_signature(item)}.forward{bare_signature(item.forward)}"
            elif hasattr(item, "apply"):
                yield f"{path}.apply{bare_signature(item.apply)}"
            else:
                yield path
    for op in operators():
        if not op.startswith("test_"):
            passes = ["forward", "backward"] if operators()[op].differentiable else ["forward"]
            for name in op, *(f"_{op}_{each}" for each in passes):
                yield str(getattr(torch.ops.cvops, name).default._schema)


def test_the_public_surface():
    promised = (Path(__file__).parent / "data/public_surface.txt").read_text().splitlines()
    assert set(public_surface()) == set(promised)
