"""The maintainers' script that runs projects by their own entry points."""

import pytest
from support import RECORDS, runs_on, slow

from cvops.tools.maintainers.projects import __main__ as script
from cvops.tools.maintainers.projects.recipes import RECIPES, Run

TRAIN = """
import torch, cvops

cvops.bias_act(torch.ones(2, 3).cuda())
print("finished")
"""


def run_toy_project(tmp_path, monkeypatch, program):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy" / "train.py").write_text(program)
    run = Run([[tmp_path / "toy" / "train.py"]], ops=["bias_act"], last_words="finished")
    monkeypatch.setitem(RECIPES, "toy", lambda clone, folder: run)
    return script.main([str(tmp_path / "toy")])


@pytest.mark.skipif(not runs_on(RECORDS["bias_act"], "cpu"), reason="needs the cpu backend")
@slow
def test_it_reads_the_closing_report_of_a_real_run(tmp_path, monkeypatch, capsys):
    assert run_toy_project(tmp_path, monkeypatch, TRAIN) == 0
    assert capsys.readouterr().out == "toy\n  cpu backend: bias_act\n  passed\n"


def test_a_program_that_fails(tmp_path, monkeypatch, capsys):
    assert run_toy_project(tmp_path, monkeypatch, "raise SystemExit(3)") == 1
    assert "FAILED: a command ended with status 3" in capsys.readouterr().out


def test_an_op_on_another_backend_or_an_early_end_is_a_failure():
    run = Run([], ops=["nms", "roi_align"], last_words="finished")
    output = "cvops: nms ran on the cpu backend; roi_align ran on the python backend\n"
    assert script.shortcomings(run, output, "cpu") == [
        "roi_align did not run on the cpu backend",
        "the output has nothing like 'finished'",
    ]


def test_an_unknown_clone(tmp_path, capsys):
    with pytest.raises(SystemExit):
        script.main([str(tmp_path)])
    assert "is not a folder with one of the names BasicSR" in capsys.readouterr().err


def test_choosing_a_model_keeps_the_preparation():
    runs = [Run([], [], "", model=model) for model in ("", "second", "pv_rcnn")]
    assert script.chosen(runs, None) == runs
    assert script.chosen(runs, ["pv_rcnn", "another project's"]) == runs[::2]
    with pytest.raises(SystemExit, match="second, pv_rcnn"):
        script.chosen(runs, ["third"])
