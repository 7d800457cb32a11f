"""`cvops run` as a transparent wrapper. No process here imports torch."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
import venv
from contextlib import contextmanager
from pathlib import Path

import pytest

from cvops.tools import _startup

RUN = ["-m", "cvops", "run"]
NOTHING = "cvops: no op ran\n"
ON_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(ON_WINDOWS, reason="needs POSIX signals and a shell")
windows_only = pytest.mark.skipif(not ON_WINDOWS, reason="needs Windows")
# A shell that stays between `cvops run` and Python, as a launch script does.
SHELL = ["cmd", "/c"] if ON_WINDOWS else ["sh", "-c", '"$@"; exit $?', "sh"]

COUNTS_SIGNALS = """
    import os, signal, sys
    for name in "SIGINT", "SIGTERM":
        signal.signal(getattr(signal, name), lambda *_: os.write(1, b"signal "))
    print(os.getpid(), flush=True)
    sys.stdin.read()
    print("finished")
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary é").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@contextmanager
def started(program):
    """Gives the process of `cvops run`, and the first line that the program has printed."""
    command = [sys.executable, *RUN, sys.executable, "-c", textwrap.dedent(program)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        yield process, process.stdout.readline()


@pytest.mark.parametrize(
    "arguments", [["run", sys.executable, "-c", ""], ["scan", "--help"], ["--help"]]
)
@pytest.mark.parametrize("command", [["-m", "cvops"], ["bin/cvops"]], ids=["module", "script"])
def test_the_command_does_not_import_torch(run_python, tmp_path, command, arguments):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/cvops").write_text("from cvops.tools.cli import main\nexit(main())")
    imports = run_python([*command, *arguments], PYTHONPROFILEIMPORTTIME="1").stderr
    assert "cvops.tools" in imports and "torch" not in imports.split()


def test_arguments_and_streams_are_the_programs_own(tmp_path):
    (script := tmp_path / "my été.py").write_text(
        "import sys; print(ascii(sys.argv[1:]), input()); print('mine', file=sys.stderr)"
    )
    arguments = ["a b", "", 'say "so"', "it's", "déjà 日本", "end \\", "*", "%PATH%", "--", "-q"]
    for program in [script], [sys.executable, script]:
        command = [sys.executable, *RUN, *program, *arguments]
        result = subprocess.run(command, input="typed", text=True, capture_output=True)
        assert (result.stdout, result.stderr) == (f"{arguments!a} typed\n", f"mine\n{NOTHING}")


@pytest.mark.parametrize("ending", ["sys.exit(7)", "os._exit(7)"])
@pytest.mark.parametrize("shell", [[], SHELL], ids=["python", "shell"])
def test_the_status_is_the_programs_own(run_python, tmp_path, temporary, shell, ending):
    (tmp_path / "main.py").write_text(f"import os, sys; {ending}")
    assert run_python([*RUN, *shell, sys.executable, "main.py"], status=7).stderr == NOTHING
    assert not list(temporary.iterdir())


@windows_only
def test_the_status_of_a_crash_is_kept(run_python):
    program = "import os; os._exit(0xC0000005 - 2**32)"
    run_python([*RUN, sys.executable, "-c", program], status=0xC0000005)


def test_quiet(run_python):
    result = run_python([*RUN, "--quiet", sys.executable, "-c", "print(1)", "--quiet"])
    assert (result.stdout, result.stderr) == ("1\n", "")


@posix_only
@pytest.mark.parametrize("send", ["kill", "killpg"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_arrives_once(send, number):
    with started(COUNTS_SIGNALS) as (process, pid):
        assert int(pid) == process.pid  # So no process is left to send the signal again.
        getattr(os, send)(process.pid, number)
        assert process.communicate(timeout=60) == ("signal finished\n", NOTHING)


@windows_only
def test_ctrl_c_arrives_once_and_the_report_follows(tmp_path):
    program = """
        import ctypes, signal, sys, time
        signals = []
        signal.signal(signal.SIGINT, lambda *_: signals.append(1))
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
        for _ in range(10):
            time.sleep(0.1)
        sys.exit(10 + len(signals))
    """
    command = [sys.executable, *RUN, sys.executable, "-c", textwrap.dedent(program)]
    own_console = subprocess.CREATE_NO_WINDOW
    result = subprocess.run(command, text=True, capture_output=True, creationflags=own_console)
    assert (result.returncode, result.stderr) == (11, NOTHING)


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_program_that_dies_of_a_signal_is_still_reported_on(temporary, name):
    program = """
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        print(flush=True)
        time.sleep(60)
    """
    with started(program) as (process, _):
        os.killpg(process.pid, getattr(signal, name))
        assert process.communicate(timeout=60)[1].endswith(NOTHING)
    assert process.returncode == -getattr(signal, name)
    assert not list(temporary.iterdir())


def test_killing_the_command_kills_the_program():
    program = "import time; print(flush=True); time.sleep(20); print('finished')"
    with started(program) as (process, _):
        process.kill()
        assert process.stdout.read() == ""


def test_what_the_program_leaves_in_the_background_lives_on(run_python, tmp_path):
    (tmp_path / "later.py").write_text(
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nos.remove('go')"
    )
    program = """
        import subprocess, sys
        nowhere = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        subprocess.Popen([sys.executable, "later.py"], **nowhere)
    """
    assert run_python([*RUN, sys.executable, "-c", textwrap.dedent(program)]).stderr == NOTHING
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 60
    while (tmp_path / "go").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@posix_only
def test_a_closed_pipe_ends_the_program_quietly():
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, *RUN, "yes"], text=True, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == NOTHING
    assert process.returncode == -signal.SIGPIPE


@posix_only
def test_the_program_has_no_child_that_it_did_not_start(run_python):
    result = run_python([*RUN, sys.executable, "-c", "import os; os.wait()"], status=1)
    assert "ChildProcessError" in result.stderr


def test_a_command_that_cannot_start(run_python, tmp_path, temporary):
    (broken := tmp_path / "broken.exe").write_bytes(b"\0\0\0\0")
    broken.chmod(0o755)
    (line,) = run_python([*RUN, broken], status=126).stderr.splitlines()
    assert line.startswith("cvops: run: cannot start")
    assert not list(temporary.iterdir())


def test_start_up_folders_do_not_recurse(run_python, tmp_path):
    """Next come another environment's folder, and a module that looks for the next too."""
    other = shutil.copytree(Path(_startup.__file__).parent, tmp_path / "cvops2/tools/_startup")
    chaining = """
        import importlib.machinery, importlib.util, os, sys
        print("mine")
        elsewhere = [x for x in sys.path if x != os.path.dirname(__file__)]
        if spec := importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere):
            spec.loader.exec_module(importlib.util.module_from_spec(spec))
    """
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/sitecustomize.py").write_text(textwrap.dedent(chaining))
    result = run_python([*RUN, sys.executable, "-c", ""], path=[other, tmp_path / "mine"])
    assert (result.stdout, result.stderr) == ("mine\nmine\n", NOTHING)


@pytest.mark.parametrize("shell", [[], SHELL], ids=["at once", "through a shell"])
def test_a_run_within_a_run(run_python, tmp_path, shell):
    program = """
        from importlib.util import find_spec
        from cvops._usage import record
        record("ran", "nms", "cpu")
        print(find_spec("DCNv3"), find_spec("MultiScaleDeformableAttention"))
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(program))
    inner = [sys.executable, *RUN, "--without", "attention", "main.py"]
    result = run_python([*RUN, "--without", "dcn", *shell, *inner])
    assert result.stdout == "None None\n"
    reports = 2 if shell or ON_WINDOWS else 1
    assert result.stderr == "cvops: nms ran on the cpu backend\n" * reports


def test_a_malformed_device_is_refused_before_the_program_starts(run_python):
    result = run_python([*RUN, "--device", "cpu:0", sys.executable, "-c", "print(1)"], status=2)
    assert result.stdout == "" and "'cpu:0'" in result.stderr


def test_a_python_without_cvops_runs_and_is_named(run_python, tmp_path):
    venv.create(tmp_path / "bare", symlinks=not ON_WINDOWS)
    python = tmp_path / "bare" / ("Scripts/python.exe" if ON_WINDOWS else "bin/python")
    forgets_our_path = (
        "import os, subprocess, sys;"
        "os.environ['PYTHONPATH'] = os.environ['PYTHONPATH'].split(os.pathsep)[0];"
        "subprocess.run([sys.argv[1], '-c', 'print(1)'])"
    )
    result = run_python([*RUN, sys.executable, "-c", forgets_our_path, python])
    assert result.stdout == "1\n"
    assert result.stderr.startswith(f"{NOTHING}cvops: {python} got no hooks")
