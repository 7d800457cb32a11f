import argparse
import json
import os
import sys
import textwrap
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from cvops.compat import Adapter, adapters
from cvops.tools import UsageError, scan
from cvops.tools.scan import findings

SETUP = "from torch.utils.cpp_extension import CUDAExtension\nCUDAExtension({!r}, ['a.cu'])\n"
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "repository").mkdir()
    return tmp_path / "repository"


@pytest.fixture
def write(root):
    def write(files):
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            is_text = isinstance(content, str)
            (root / name).write_bytes(textwrap.dedent(content).encode() if is_text else content)

    return write


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setattr(findings, "has_cuda_gpu", lambda: False)

    def command(*arguments):
        parser = argparse.ArgumentParser()
        scan.add_arguments(parser)
        return scan.run(parser.parse_args(list(map(str, arguments)))), capsys.readouterr().out

    return command


@pytest.fixture
def scanned(root, write, command):
    """Writes a repository, and returns its JSON with the extensions by their names."""

    def scanned(files):
        write(files)
        status, output = command(root, "--json")
        found = json.loads(output)
        assert status == {"runs": 0, "blocked": 1, "depends": 3}[found["verdict"]]
        return found | {"extensions": {each["name"]: each for each in found["extensions"]}}

    return scanned


def summary(found):
    return {name: (each["need"], each["status"]) for name, each in found["extensions"].items()}


def test_a_served_extension(scanned, root, command, monkeypatch):
    found = scanned(
        {
            "main.py": "import models.attention\nmodel.cuda()",
            "models/attention.py": "import torch\nimport MultiScaleDeformableAttention as MSDA",
            "models/ops/setup.py": SETUP.format("MultiScaleDeformableAttention"),
        }
    )
    assert found["extensions"]["MultiScaleDeformableAttention"] == {
        "name": "MultiScaleDeformableAttention",
        "jit": False,
        "need": "required",
        "status": "served",
        "adapter": "attention",
        "pip": None,
        "built_at": ["models/ops/setup.py:2"],
        "used_at": ["models/attention.py:2"],
        "required_by": ["main.py"],
    }
    assert (found["verdict"], found["hard_coded_cuda"]) == ("runs", ["main.py:2"])
    monkeypatch.chdir(root)
    assert command()[1].endswith("Run:\n    cvops run --device cpu main.py\n")


def test_an_extension_that_can_only_be_imported_is_not_called_served(scanned, root, command):
    found = scanned({"main.py": "import chamfer, gridding\nchamfer.forward, gridding.backward"})
    statuses = {name: each["status"] for name, each in found["extensions"].items()}
    assert statuses == {"chamfer": "served", "gridding": "importable"}
    assert found["verdict"] == "runs"
    assert "unless your model calls gridding. Run:" in command(root)[1]


def test_a_missing_extension_names_the_scripts_that_it_stops(write, root, command):
    write(
        {
            "train.py": "import acme",
            "plot.py": "import acme.drawing",
            "convert.py": "import numpy",
            "acme/__init__.py": "from .ops import warp",
            "acme/drawing.py": "",
            "acme/ops/__init__.py": "from . import kernels",
            "setup.py": SETUP.format("acme.ops.kernels"),
        }
    )
    status, output = command(root)
    assert status == 1
    assert "acme.ops.kernels: required, not served\n    built at setup.py:2\n" in output
    assert "stops    train.py, plot.py\n" in output
    assert "Blocked: it requires acme.ops.kernels" in output


@pytest.mark.parametrize(
    ("code", "need"),
    [
        ("import warp", "required"),
        ("from warp import forward", "required"),
        ("import importlib\nimportlib.import_module('warp')", "required"),
        ("try: import warp\nexcept ImportError: warp = None", "optional"),
        ("try: import warp\nexcept: pass", "optional"),
        ("try: import warp\nexcept (OSError, ImportError):\n def f(): raise OSError", "optional"),
        ("with contextlib.suppress(ImportError): import warp", "optional"),
        ("try: import warp\nexcept ImportError: raise OSError('build it')", "required"),
        ("try: import warp\nexcept ImportError: sys.exit(1)", "required"),
        ("try: import warp\nexcept KeyError: pass", "required"),
        ("try: import warp\nexcept ImportError: pass\nforward = warp.forward", "required"),
        ("try: import warp\nexcept ImportError: warp = None\nkernels = warp", "optional"),
        ("try: from warp import f\nexcept ImportError: from .warp import f", "required"),
        ("def f(): import warp", "conditional"),
        ("if fast: import warp", "conditional"),
        ("if TYPE_CHECKING: import warp", "unused"),
        ("# import warp\n'import warp'", "unused"),
    ],
)
def test_how_much_an_import_is_needed(scanned, code, need):
    found = scanned({"train.py": code, "ops/setup.py": SETUP.format("warp")})
    assert summary(found) == {"warp": (need, "missing")}
    assert found["verdict"] == {"required": "blocked", "conditional": "depends"}.get(need, "runs")


@pytest.mark.parametrize(
    ("files", "need"),
    [
        ({"train.py": "try: import lib.ops\nexcept ImportError: pass"}, "optional"),
        ({"train.py": "sys.path.append('lib')\nimport ops"}, "required"),
        ({"train.py": ""}, "conditional"),
        ({"tools/train.py": "", "projects/extra/train.py": "import lib.ops"}, "conditional"),
        ({"train.py": "", "tools/profile_it.py": "import lib.ops"}, "conditional"),
        (
            {"train.py": "", "configs/a.py": "custom_imports = dict(imports=['lib.ops'])"},
            "required",
        ),
        ({"train.py": "", "lib/__init__.py": "from . import ops"}, "required"),
    ],
)
def test_a_need_follows_the_chain_of_imports(scanned, files, need):
    found = scanned({"lib/__init__.py": "", "lib/ops.py": "import natten"} | files)
    assert summary(found) == {"natten": (need, "missing")}


def test_a_plugin_among_many_is_not_required(scanned):
    files = {f"configs/{x}.py": f"plugin_dir = 'projects/{x}/'" for x in ("a", "b")}
    files |= {"projects/a/__init__.py": "import natten", "projects/b/__init__.py": ""}
    assert summary(scanned(files | {"train.py": ""})) == {"natten": ("conditional", "missing")}


def test_tests_need_nothing_but_a_script_named_test_does(scanned):
    found = scanned({"tests/test_a.py": "import natten", "test.py": "import lietorch"})
    assert summary(found) == {"natten": ("unused", "missing"), "lietorch": ("required", "missing")}


@pytest.mark.parametrize(
    "code",
    [
        "CUDAExtension(name='acme.warp', sources=[])",
        "kind = CppExtension\nkind = CUDAExtension\nkind('acme.warp', [])",
        "from setuptools import Extension as E\nE('acme.warp', [])",
        "import setuptools\nsetuptools.Extension('acme.warp', [])",
        "NAME = 'acme'\nCppExtension(NAME + '.warp', [])",
        "[CppExtension(f'acme.{x}', []) for x in ['warp']]",
        "def make(a, b): return CUDAExtension('%s.%s' % (b, a))\nmake('warp', b='acme')",
        "def make(a, b='acme'): return CUDAExtension('{}.{}'.format(b, a))\nmake(a='warp')",
    ],
)
def test_the_name_of_a_build_is_worked_out(scanned, code):
    found = scanned({"setup.py": code, "train.py": "from acme import warp"})
    assert summary(found) == {"acme.warp": ("required", "missing")}
    assert found["extensions"]["acme.warp"]["built_at"][0].startswith("setup.py:")


def test_a_build_whose_name_is_unknown_is_not_passed_over(scanned):
    found = scanned({"setup.py": "n = n + n\nCUDAExtension(n, [])", "train.py": "import warp"})
    assert found["verdict"] == "depends"
    assert list(found["extensions"]) == ["(the build at setup.py:2)"]


def test_cython_cmake_and_builds_in_place(scanned):
    found = scanned(
        {
            "train.py": "import lib.overlaps, poses.build.poses\nfrom wrappers.grid import sample",
            "lib/overlaps.pyx": "",
            "poses/CMakeLists.txt": "project(poses)\npybind11_add_module(poses a.cpp)",
            "wrappers/grid/setup.py": SETUP.format("sample"),
        }
    )
    names = "lib.overlaps", "poses.build.poses", "wrappers.grid.sample"
    assert summary(found) == dict.fromkeys(names, ("required", "missing"))


def test_builds_at_run_time(scanned):
    code = """
        import torch.utils.cpp_extension as cpp
        from torch.utils.cpp_extension import load
        from torch_utils import custom_ops
        load("fused", sources=[])
        cpp.load_inline(name="render", cpp_sources="")
        json.load("other"), torch.load("other")
        def init(): custom_ops.get_plugin(module_name="bias_act_plugin")
    """
    found = scanned({"train.py": code})
    assert summary(found) == {
        "fused": ("required", "served"),
        "render": ("required", "missing"),
        "bias_act_plugin": ("conditional", "served"),
    }
    assert all(each["jit"] for each in found["extensions"].values())


def test_the_extension_inside_a_supplied_package_need_not_be_built(scanned):
    files = {
        "train.py": "import pointops",
        "libs/pointops/setup.py": 'setup(ext_modules=[CUDAExtension("pointops._C", ["a.cu"])])',
        "libs/pointops/functions/query.py": "from pointops._C import knn_query_cuda",
    }
    found = scanned(files)
    assert (found["verdict"], summary(found)["pointops._C"][1]) == ("runs", "served")


def test_a_fallback_is_not_needed_where_the_import_is_served(scanned):
    code = """
        from torch.utils.cpp_extension import load
        try:
            import pointnet2_ops._ext as _ext
        except ImportError:
            _ext = load("_ext", sources=[])
    """
    found = scanned({"train.py": code})
    assert (found["verdict"], summary(found)["_ext"]) == ("runs", ("unused", "missing"))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from mmcv.ops import nms", {"mmcv._ext": "served"}),
        ("from mmcv import Config", {}),
        ("import mmdet.apis", {"mmcv._ext": "served"}),
        ("from detectron2 import layers", {"detectron2._C": "served"}),
        ("import spconv.pytorch as spconv", {"spconv": "served"}),
        ("from spconv.pytorch.utils import PointToVoxel", {"spconv": "served"}),
        ("from spconv.pytorch.functional import sparse_add", {"spconv": "served"}),
        ("from spconv.modules import SparseModule", {"spconv": "served"}),
        ("import spconv.pytorch.quantization", {"spconv.pytorch.quantization": "missing"}),
        ("import spconv.test_utils", {"spconv.test_utils": "missing"}),
        ("from torch_scatter import scatter", {"torch_scatter": "served"}),
        ("from MinkowskiEngine.MinkowskiOps import cat", {"MinkowskiEngine": "served"}),
        ("from torch_sparse import spmm", {"torch_sparse": "missing"}),
        ("import nerfacc", {"nerfacc": "installable"}),
        ("import other_cuda", {"other_cuda": "missing"}),
        ("import _ext\n_ext.dcn_v2_forward", {"_ext": "served"}),
        ("import _ext\n_ext.warp", {"_ext": "missing"}),
        ("import torch._C\nfrom helpers import to_cuda", {}),
    ],
)
def test_modules_from_outside(scanned, code, expected):
    found = scanned({"train.py": code})
    assert summary(found) == {name: ("required", status) for name, status in expected.items()}


def test_python_that_is_named_like_an_extension_is_none(scanned):
    found = scanned(
        {
            "train.py": "import DCNv3, natten, warp\nfrom acme import _C, to_cuda",
            "DCNv3.py": "",
            "warp.py": "",
            "natten/__init__.py": "",
            "acme/__init__.py": "from .defaults import _C\ndef to_cuda(): pass",
            "acme/defaults.py": "_C = CfgNode()",
            "other/setup.py": SETUP.format("warp"),
        }
    )
    assert summary(found) == {"warp": ("unused", "missing")}


def test_what_is_built_or_installed_is_not_in_the_way(scanned, tmp_path, monkeypatch):
    (tmp_path / "site" / "natten").mkdir(parents=True)
    (tmp_path / "site" / "natten" / "__init__.py").write_text("raise SystemExit")
    (tmp_path / "site" / "lietorch").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    found = scanned(
        {
            "train.py": "import natten, lietorch\nfrom acme import _C, old_cuda",
            "acme/__init__.py": "",
            f"acme/_C{EXTENSION_SUFFIXES[0]}": "",
            "acme/old_cuda.cpython-36m-x86_64-linux-gnu.so": "",
        }
    )
    assert {name: status for name, (_, status) in summary(found).items()} == {
        "natten": "installed",
        "acme._C": "installed",
        "lietorch": "missing",
        "acme.old_cuda": "missing",
    }


@pytest.mark.parametrize(("optional", "options"), [(False, ""), (True, "--add acme ")])
def test_a_new_adapter_is_picked_up(scanned, monkeypatch, optional, options):
    adapter = Adapter("acme", "Acme's kernels.", optional=optional)
    adapter.extension("AcmeKernels", "*.warp_cuda", contents={})
    monkeypatch.setitem(adapters(), "acme", adapter)
    found = scanned({"train.py": "import AcmeKernels\nimport lib.warp_cuda"})
    assert [each["adapter"] for each in found["extensions"].values()] == ["acme", "acme"]
    assert found["command"] == f"cvops run {options}train.py"


@pytest.mark.parametrize(
    ("code", "is_hard_coded"),
    [
        ("x.cuda()", True),
        ("x.to('cuda:0')", True),
        ("torch.zeros(1, device=f'cuda:{rank}')", True),
        ("device = 'cuda'", True),
        ("parser.add_argument('--device', default='cuda')", True),
        ("torch.cuda.FloatTensor(1)", True),
        ("device = 'cuda' if torch.cuda.is_available() else 'cpu'", False),
        ("if torch.cuda.is_available(): x.cuda()", False),
        ("print('cuda')  # x.cuda()", False),
    ],
)
def test_hard_coded_cuda(scanned, code, is_hard_coded):
    options = "--device cpu " if is_hard_coded else ""
    assert scanned({"demo.py": code})["command"] == f"cvops run {options}demo.py"


def test_a_machine_with_a_gpu_needs_no_device(scanned, monkeypatch):
    monkeypatch.setattr(findings, "has_cuda_gpu", lambda: True)
    assert scanned({"demo.py": "x.cuda()"})["command"] == "cvops run demo.py"


@pytest.mark.parametrize(
    "content",
    [
        "# coding: latin-1\nimport natten\n'é'".encode("latin-1"),
        "# -*- coding: gbk -*-\nimport natten\n'卷积'".encode("gbk"),
        "\r\nimport natten\r\n'é \\d'".encode("utf-8-sig"),
    ],
)
def test_encodings(scanned, content):
    found = scanned({"train.py": content})
    assert found["extensions"]["natten"]["used_at"] == ["train.py:2"]
    assert not found["unparsed"]


@pytest.mark.parametrize(
    "flaw",
    [b"print 'old'", b"# coding: future_fstrings", b"'\xff'", b"\0", b"x = 1" + b" + 1" * 20_000],
    ids=["python 2", "unknown encoding", "bad utf-8", "null", "too deep"],
)
def test_a_file_that_does_not_parse_is_still_read_for_its_imports(scanned, flaw):
    found = scanned({"train.py": flaw + b"\nfrom natten import (a,\n    b)\n"})
    assert found["extensions"]["natten"]["used_at"] == ["train.py:2"]
    assert (found["verdict"], list(found["unparsed"])) == ("blocked", ["train.py"])


def test_environments_copies_and_data_are_not_read(scanned):
    others = "env/lib/a.py", "conda/a.py", ".git/a.py", "build/lib.linux/a.py", "data/999/a.py"
    found = scanned(
        {"train.py": "", "env/pyvenv.cfg": "", "conda/conda-meta/history": ""}
        | {f"data/{index:03}/a.jpg": "" for index in range(70)}
        | {f"models/{index:03}/a.py": "" for index in range(70)}
        | dict.fromkeys(others, "import natten")
        | {"models/999/a.py": "import lietorch"}
    )
    assert list(found["extensions"]) == ["lietorch"]
    assert set(found["skipped"]) == {"env", "conda", "data"}


@needs_links
def test_links_and_pipes(scanned, root):
    (root / "loop").symlink_to(root)
    (root / "up").symlink_to(root.parent)
    (root / "itself.py").symlink_to(root / "itself.py")
    (root / "broken.py").symlink_to(root / "gone.py")
    os.mkfifo(root / "pipe.py")
    found = scanned({"train.py": "import natten"})
    assert found["extensions"]["natten"]["used_at"] == ["train.py:1"]
    assert list(found["skipped"]) == ["up"]


def test_a_submodule_that_is_imported_but_not_checked_out(scanned):
    modules = "".join(f'[submodule "{x}"]\n\tpath = lib/{x}\n' for x in ("points", "viewer"))
    found = scanned({"train.py": "import points.models", ".gitmodules": modules})
    assert (found["verdict"], list(found["absent"])) == ("depends", ["lib/points"])
    assert scanned({"lib/points/models.py": ""})["verdict"] == "runs"


def test_what_cannot_be_scanned(root, command):
    with pytest.raises(UsageError, match="nowhere is not a folder"):
        command(root / "nowhere")
    with pytest.raises(UsageError, match="it has no Python files"):
        command(root)


def test_describe_missing(write, root):
    write({"ops/setup.py": SETUP.format("warp")})
    assert scan.describe_missing("warp", root) == "ops/setup.py:2 builds it"
    assert scan.describe_missing("natten.functional", None) == "installing natten builds it"
    assert "pip install cupy" in scan.describe_missing("cupy", root)
    assert scan.describe_missing("yaml", root) is None


def test_the_command_imports_neither_torch_nor_the_repository(write, root, run_python):
    trap = "open('ran', 'w')\n"
    write(
        {
            "train.py": trap + "import acme, mmcv.ops, natten",
            "acme/__init__.py": trap + "from . import _C",
            "setup.py": trap + SETUP.format("acme._C"),
        }
    )
    arguments = ["-X", "importtime", "-m", "cvops", "scan", root]
    result = run_python(arguments, status=1, path=root)
    assert "acme._C: required, not served" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "cvops.tools.scan.source" in imported
    assert not imported & {"torch", "mmcv", "acme"}
    assert not (root.parent / "ran").exists()
