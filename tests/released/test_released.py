"""Programs and files made with a released cvops still work.

Each folder here is named after a released commit, and holds what that release wrote:

    surface.json     names with their parameters, schemas and flags, to which later ones may add
    signatures.txt   the same for layers' `forward`, and for the backward operators
    layers.pt        whole pickled layers, with their state dicts, inputs and results
    *.pt2            an exported program and its decomposed twin, with program_io.pt
"""

import importlib
import inspect
import io
import json
import re
from pathlib import Path

import pytest
import torch
from support import needs_torch, some

from cvops.tools.cli import main

every_release = pytest.mark.parametrize(
    "release",
    [x.parent for x in Path(__file__).parent.glob("*/surface.json")],
    ids=lambda x: x.name,
)


def surface(release, part):
    return some(json.loads((release / "surface.json").read_text())[part].items())


def parameters(thing):
    if isinstance(thing, type) and thing.__name__.endswith("Function"):
        thing = thing.apply
    try:
        found = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):  # no callable, or a built-in one
        return []
    plain = int, float, str, bool, tuple, type(None)
    return [f"{x.name}={x.default!r}" if isinstance(x.default, plain) else x.name for x in found]


def assert_begins_with(now, then, name):
    """A parameter may also have gained a default."""
    assert [new if "=" in old else new.split("=")[0] for new, old in zip(now, then)] == then, name


@every_release
def test_names_and_parameters(release):
    for path, then in surface(release, "names"):
        module, name = path.split(":")
        assert_begins_with(parameters(getattr(importlib.import_module(module), name)), then, path)


@every_release
def test_schemas(release):
    for name, then in surface(release, "schemas"):
        arguments = getattr(torch.ops.cvops, name).default._schema.arguments
        assert_begins_with([f"{x.type} {x.name}" for x in arguments], then, name)


@every_release
def test_whole_schemas_and_forward_methods(release):
    checked = 0
    for line in (release / "signatures.txt").read_text().splitlines():
        if match := re.match(r"cvops::(\w+)", line):
            schema = getattr(torch.ops.cvops, match[1]).default._schema
            assert str(schema).replace("SymInt", "int") == line
        elif match := re.fullmatch(r"([\w.]+)\.(\w+)\(.*\)\.forward\((.*)\)", line):
            layer = getattr(importlib.import_module(match[1]), match[2])
            assert_begins_with(
                parameters(layer.forward), match[3].replace("*", "").split(", "), line
            )
        checked += bool(match)
    assert checked


@every_release
def test_flags(release, capsys):
    for command, then in surface(release, "flags"):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        assert set(then) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out))


@every_release
def test_pickled_layers_and_state_dicts(release):
    for name, stored in some(torch.load(release / "layers.pt", weights_only=False).items()):
        layer = torch.load(io.BytesIO(stored["pickle"]), weights_only=False)
        fresh = type(layer)(*stored["arguments"]).eval()
        fresh.load_state_dict(stored["state"])
        for each in layer, fresh:
            torch.testing.assert_close(each(*stored["inputs"]), stored["result"], msg=name)


@needs_torch("2.14", "the format of exported programs is another")
@every_release
def test_exported_programs(release):
    inputs, result = torch.load(release / "program_io.pt")
    for path in some(release.glob("*.pt2")):
        torch.testing.assert_close(torch.export.load(path).module()(*inputs), result)
