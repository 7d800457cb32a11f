"""Programs and files made with a released cvops still work.

Each folder here is named after a released commit, and holds what that release wrote:

    surface.json     names with their parameters, schemas and flags, to which later ones may add
    forwards.txt     the same for layers' `forward`
    layers.pt        whole pickled layers, with their state dicts, inputs and results
    sparse.pt        the same for sparse networks, with a pickled tensor from their middle
    nested_packs.pt  a pickled model with deformable Packs, whose parent has a load hook
    hooked.pt        modules that hold a function of a hook, and all that hooks gave to programs
    *.pt2            an exported program and its decomposed twin, with program_io.pt

The schemas are those that an exported program can name. The backward operators are in no file.
"""

import importlib
import inspect
import io
import json
import pickle
import re
import sys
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
    return some(json.loads((release / "surface.json").read_text("utf-8"))[part].items())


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
def test_forward_methods(release):
    for line in some((release / "forwards.txt").read_text("utf-8").splitlines()):
        module, name, then = re.fullmatch(r"([\w.]+)\.(\w+)\.forward\((.*)\)", line).groups()
        forward = getattr(importlib.import_module(module), name).forward
        assert_begins_with(parameters(forward), then.replace("*", "").split(", "), line)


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


def test_the_flat_module_paths_are_those_that_pickles_of_6ec6303_can_name():
    """A model may hold any public function or class, which a pickle names by its module."""
    named = set()
    for path, _ in surface(Path(__file__).parent / "6ec6303", "names"):
        module, name = path.split(":")
        thing = getattr(importlib.import_module(module), name)
        home = re.fullmatch(r"cvops\.ops\.\w+\.([a-z]\w+)", getattr(thing, "__module__", ""))
        if home:
            named.add(flat := f"cvops.ops.{home[1]}")
            assert pickle.loads(f"c{flat}\n{thing.__name__}\n.".encode()) is thing
    aliases = {
        x
        for x, module in sys.modules.items()
        if x.startswith("cvops.ops.") and x != module.__name__
    }
    assert aliases == named


def test_a_pickled_parent_of_packs_still_loads_old_keys():
    model = torch.load(Path(__file__).parent / "c222840/nested_packs.pt", weights_only=False)
    new = {key: torch.randn_like(x) for key, x in model.state_dict().items()}
    model.load_state_dict({key.replace(".conv_offset", "_offset"): x for key, x in new.items()})
    torch.testing.assert_close(dict(model.state_dict()), new, rtol=0, atol=0)


def test_pickled_functions_of_hooks_and_stand_ins():
    stored = torch.load(Path(__file__).parent / "c222840/hooked.pt", weights_only=False)
    assert all(map(callable, some(stored["callables"])))
    for module, arguments, result in some(stored["calls"]):
        torch.testing.assert_close(module.op(*arguments), result)


def sparse_network(form):
    return form.SparseSequential(
        form.SubMConv3d(3, 4, 3, indice_key="fine"),
        torch.nn.BatchNorm1d(4),
        form.SparseConv3d(4, 5, 3, 2, 1, indice_key="down"),
        form.SubMConv3d(5, 6, 1),
        form.SparseInverseConv3d(6, 2, 3, "down"),
    )


@pytest.mark.parametrize(
    "path", some(Path(__file__).parent.glob("*/sparse.pt")), ids=lambda x: x.parent.name
)
def test_pickled_sparse_networks_and_tensors(path):
    for name, stored in some(torch.load(path).items()):
        form = importlib.import_module(name)
        network, middle = torch.load(io.BytesIO(stored["pickle"]), weights_only=False)
        fresh = sparse_network(form).eval()
        fresh.load_state_dict(stored["state"])
        for each in network, fresh:
            scene = form.SparseConvTensor(stored["features"], stored["indices"], [8, 8, 8], 1)
            torch.testing.assert_close(each(scene).dense(), stored["result"])
        torch.testing.assert_close(middle.features, stored["middle"])
        rest = form.SparseSequential(*list(fresh.children())[1:])
        torch.testing.assert_close(rest(middle).dense(), stored["result"])
        torch.testing.assert_close(rest(middle.to("cpu", copy=True)).dense(), stored["result"])
        assert "indice_keys=['fine']" in repr(middle)
        again = form.SubMConv3d(4, 4, 3, indice_key="fine")  # its stored pairs have no snapshot
        bare = form.SparseConvTensor(middle.features, middle.indices, [8, 8, 8], 1)
        torch.testing.assert_close(again(middle).features, again(bare).features)


def test_the_sparse_searches_that_exported_programs_name():
    """In their tables, a row that is not its site's owner has only its centre tap."""
    sites = torch.tensor([[0, 1], [0, 0], [0, 1]]), 1, [2]
    table = torch.ops.cvops.sparse_neighbours(*sites, [3], [1])
    assert table.tolist() == [[1, 0, -1], [-1, 1, 0], [-1, 2, -1]]
    indices, table = torch.ops.cvops.sparse_sites(*sites, [1], [2], [2], [0], [1], False)
    assert (indices.tolist(), table.tolist()) == ([[0, 0]], [[1, 0]])


@needs_torch("2.14", "the format of exported programs is another")
@every_release
def test_exported_programs(release):
    inputs, result = torch.load(release / "program_io.pt")
    for path in some(release.glob("*.pt2")):
        torch.testing.assert_close(torch.export.load(path).module()(*inputs), result)
