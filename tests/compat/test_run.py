"""`cvops run`, with a mock of mmcv, so that each process starts quickly."""

import os
import sys
import textwrap

import pytest
from support import slow

from cvops.tools.cli import main

RUN = ["-m", "cvops", "run"]
REPORT = """
    def report(*_):
        import mmcv._ext
        return mmcv._ext.nms.__module__.partition(".")[0]
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").touch()
    return lambda name, *parts: (tmp_path / name).write_text("".join(map(textwrap.dedent, parts)))


@pytest.mark.parametrize("program", [["main.py"], pytest.param(["-m", "main"], marks=slow)])
def test_arguments_status_and_late_imports(run_python, write, program):
    text = """
        import sys
        print(__name__, sys.argv[1:], "torch" in sys.modules, report())
        sys.exit(7)
    """
    write("main.py", REPORT, text)
    result = run_python([*RUN, *program, "-m", "x y", "--help", "--", "z"], status=7)
    assert result.stdout == "__main__ ['-m', 'x y', '--help', '--', 'z'] False cvops\n"


@slow
def test_workers_that_are_spawned_or_forked(run_python, write):
    program = """
        if __name__ == "__main__":
            from multiprocessing import get_all_start_methods
            from torch.utils.data import DataLoader
            for way in "spawn", get_all_start_methods()[0]:
                options = {"collate_fn": report, "multiprocessing_context": way}
                print(*DataLoader([0], num_workers=1, **options))
    """
    write("main.py", REPORT, program)
    assert run_python([*RUN, "main.py"]).stdout.split() == ["cvops"] * 2


@slow
def test_torchruns_ranks(run_python, write, tmp_path):
    write("main.py", REPORT, "import os\nopen('rank' + os.environ['RANK'], 'w').write(report())")
    launcher = [
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
        "--local-addr=localhost",
    ]
    run_python([*RUN, *launcher, "--nproc-per-node=2", "main.py"])
    assert [(tmp_path / f"rank{i}").read_text() for i in (0, 1)] == ["cvops"] * 2


def test_the_users_own_sitecustomize_still_runs(run_python, write, tmp_path):
    write("sitecustomize.py", "print('mine')")
    write("main.py", "import sitecustomize; print(sitecustomize.__file__)")
    lines = run_python([*RUN, "main.py"], path=tmp_path).stdout.splitlines()
    assert lines == ["mine", "mine", str(tmp_path / "sitecustomize.py")]


@slow
def test_transformers_is_hooked_too(run_python, write):
    pytest.importorskip("transformers")
    module = "transformers.models.rt_detr.modeling_rt_detr"
    write("main.py", f"import {module}")
    report = run_python([*RUN, "--without", "torchvision", "main.py"]).stderr.splitlines()[-1]
    assert report == f"cvops: no op ran, though cvops served {module}"


@slow
def test_looking_for_a_package_installs_nothing(run_python, write):
    text = """
        import importlib.util, sys
        assert importlib.util.find_spec("mmcv") and "cvops" not in sys.modules
        print(report())
    """
    write("main.py", REPORT, text)
    assert run_python([*RUN, "main.py"]).stdout == "cvops\n"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux's affinity")
def test_the_program_keeps_its_cores_though_openmp_binds_threads(run_python, write):
    write("main.py", "import os; print(sorted(os.sched_getaffinity(0)))")
    cores = run_python([*RUN, "main.py"], OMP_PROC_BIND="true").stdout
    assert cores == f"{sorted(os.sched_getaffinity(0))}\n"


def test_nothing_to_run(capsys):
    assert main(["run"]) == 2
    assert "needs a script" in capsys.readouterr().err
    assert main(["run", "trian.py"]) == 2
    assert "trian.py is neither a Python file nor a command" in capsys.readouterr().err


def test_a_shell_script_and_the_ops_of_its_children(run_python, write, tmp_path):
    program = """
        import os, torch, cvops, DCNv3
        cvops.bias_act(torch.ones(1))
        with cvops.use_backend("python"):
            cvops.upfirdn2d(torch.ones(1, 1, 1, 1), None)
        cvops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
        os._exit(3)
    """
    write("main.py", program)
    shell = ["cmd", "/c", "train.bat"] if sys.platform == "win32" else ["sh", "train.sh"]
    write("train.sh", '"$1" main.py')
    write("train.bat", "%1 main.py")  # A batch file's code page could not spell every path.
    (tmp_path / "temporary").mkdir()
    command = [*RUN, *shell, sys.executable]
    result = run_python(command, status=3, TMPDIR=str(tmp_path / "temporary"))
    assert result.stderr.splitlines()[-1] == (
        "cvops: bias_act, nms ran on the cpu backend; upfirdn2d ran on the python backend"
    )
    assert not list((tmp_path / "temporary").glob("cvops*"))


def test_no_op_ran_and_a_hook_left_out(run_python, write):
    write(
        "main.py", "from importlib.util import find_spec as f; print(f('DCNv3'), bool(f('mmcv')))"
    )
    result = run_python([*RUN, "--without", "dcn", "main.py"])
    assert (result.stdout, result.stderr) == ("None True\n", "cvops: no op ran\n")


@slow
def test_the_device_reaches_a_child_and_cures_what_the_report_says(run_python, write):
    program = """
        import subprocess, sys
        child = "import torch; print(torch.ones(1).cuda().device)"
        sys.exit(subprocess.call([sys.executable, "-c", child]))
    """
    write("main.py", program)
    failure = run_python([*RUN, "main.py"], status=1, CUDA_VISIBLE_DEVICES="")
    assert failure.stderr.endswith("use `cvops run --device cpu`.\n")
    cured = run_python([*RUN, "--device", "cpu", "main.py"], CUDA_VISIBLE_DEVICES="")
    assert cured.stdout == "cpu\n" and cured.stderr.endswith("cvops: no op ran\n")


def test_the_hooks_need_no_import_but_cvops(run_python):
    run_python("import cvops; cvops.compat.install(); cvops.compat.spconv.SubMConv3d(1, 1, 3)")
