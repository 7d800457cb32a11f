"""What the commands must do differently on each operating system."""

import io
import platform
import signal
import subprocess
import sys

import pytest
import torch

from cvops.tools import info
from cvops.tools.terminal import show_progress


def test_the_processor_is_named_by_its_model():
    name = info.device_name(torch.device("cpu"))
    assert name and name == name.strip()
    if (sys.platform, platform.machine()) != ("linux", "aarch64"):
        assert name != platform.machine()


@pytest.mark.parametrize(
    ("system", "status", "is_damaged"),
    [
        ("linux", 0, False),
        ("linux", 1, False),
        ("linux", -signal.SIGSEGV, True),
        ("linux", -signal.SIGILL, False),
        ("win32", 0, False),
        ("win32", 1, False),
        ("win32", 0xC0000005, True),  # an access violation
        ("win32", 0xC000001D, False),  # an illegal instruction
    ],
)
def test_info_tells_a_crash_from_a_refusal_to_load(monkeypatch, system, status, is_damaged):
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda *x, **_: subprocess.CompletedProcess(x, status))
        patch.setattr(sys, "platform", system)
        report = info._crash_on_loading(info.backends()["cpu"])
    assert ("is damaged" in (report or "")) == is_damaged


def test_progress_on_a_terminal_stays_on_one_line_without_escape_sequences(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("COLUMNS", "7")
    for text in "too long to fit", "nms", "":
        show_progress(text)
    assert terminal.getvalue() == "\rtoo lo\r" + "\rnms   \r" + "\r      \r"
