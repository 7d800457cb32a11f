import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import every_real_device

import cvops
from cvops.registry import backends
from cvops.testing import op_records
from cvops.testing.devices import backends_for
from cvops.tools import bench, floor, timing
from cvops.tools.cli import main
from cvops.tools.maintainers import scaling
from cvops.tools.workloads import all_workloads
from cvops.tools.workloads.attention.multi_scale_deform_attn import _arguments


def test_info(capsys):
    assert main(["info"]) == 0
    report = capsys.readouterr().out
    for fact in cvops.__version__, "torch", "instruction set", "backend cuda", "ms_deform_attn":
        assert fact in report


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, "-m", "cvops", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipe" not in process.stderr.read()
    assert process.returncode == 141


@pytest.mark.parametrize(
    "only", [["--only", "nms", "tin"], pytest.param([], marks=pytest.mark.slow)]
)
def test_check_passes(capsys, only):
    assert main(["check", "--device", "cpu", *only]) == 0
    assert "every backend matches" in capsys.readouterr().out


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_check_fails_on_a_mismatch(capsys, monkeypatch, phase):
    kernels = backends()["cpu"].kernels
    right = kernels["ms_deform_attn"]
    wrong = {
        "forward": lambda *args: right.forward(*args) * 1.001,
        "backward": lambda *args: [gradient * 1.001 for gradient in right.backward(*args)],
    }
    monkeypatch.setitem(kernels, "ms_deform_attn", replace(right, **{phase: wrong[phase]}))
    assert main(["check", "--device", "cpu", "--only", "ms_"]) == 1
    assert ("result:" if phase == "forward" else "gradient of value:") in capsys.readouterr().out


def test_every_op_has_one_quick_workload():
    quick = [workload for workload in all_workloads().values() if workload.quick]
    ops = [cvops.explain(each.function, *each.make_arguments()).op for each in quick]
    assert sorted(ops) == sorted(op_records())


@pytest.fixture
def tiny_workloads(monkeypatch):
    def missing():
        raise ImportError

    def refusing(*args):
        raise RuntimeError("not on this device")

    workload = all_workloads()["attn_decoder"]
    peers = {
        "grid_sample": workload.peers["grid_sample"],
        "missing": missing,
        "refusing": lambda: refusing,
        "forward_only": lambda: torch.no_grad()(workload.function),
    }
    tiny = replace(workload, make_arguments=partial(_arguments, 1, [(4, 5)], 3), peers=peers)
    monkeypatch.setattr(
        bench, "all_workloads", lambda: {"tiny": tiny, "other": replace(tiny, quick=False)}
    )
    monkeypatch.setattr(timing, "_MAX_CALLS", 3)


@every_real_device
def test_bench_as_json(capsys, tiny_workloads, device):
    assert main(["bench", "--json", "--device", device, "--only", "ti"]) == 0
    output = capsys.readouterr()
    ours, python, peer, refusing, forward_only = json.loads(output.out)["results"]
    assert ours["backend"] == backends_for(device)[0]
    assert (python["implementation"], peer["implementation"]) == ("python", "grid_sample")
    assert min(ours["forward_ms"], ours["step_ms"], peer["step_ms"]) > 0
    assert ("step_busy_ms" in ours) == (device == "cuda")
    assert refusing["error"] == "not on this device"
    assert "forward_ms" in forward_only
    assert "step_ms" not in forward_only
    assert "[1/1] tiny float32 cvops" in output.err


def test_bench_keeps_the_forward_pass_of_a_talkative_rival_that_cannot_train(capsys, monkeypatch):
    def rival(input, *_):
        print("a notice")
        if torch.is_grad_enabled():
            raise RuntimeError("no backward pass")
        return -input

    workload = replace(all_workloads()["upfirdn_small"], peers={"rival": lambda: rival})
    monkeypatch.setattr(bench, "all_workloads", lambda: {"small": workload})
    assert main(["bench", "--json", "--device", "cpu", "--without", "python"]) == 0
    _, row = json.loads(capsys.readouterr().out)["results"]
    assert row["error"] == "no backward pass" and row["forward_ms"] > 0 and "step_ms" not in row


def test_bench_without_some_rivals(capsys, tiny_workloads):
    assert (
        main(["bench", "--json", "--only", "ti", "--floor", "--without", "python", "refusing"]) == 0
    )
    names = [row["implementation"] for row in json.loads(capsys.readouterr().out)["results"]]
    assert names == ["cvops", "floor", "grid_sample", "forward_only"]


@every_real_device
def test_bench_compares_with_deterministic_mode_and_a_larger_input(
    capsys, monkeypatch, tiny_workloads, device
):
    def noted(function, args):
        mode = torch.are_deterministic_algorithms_enabled()
        return {"deterministic": mode, "images": len(function(*args))}

    monkeypatch.setattr(bench, "_measure", noted)
    options = "--json", "--device", device, "--only", "ti", "--deterministic", "--scale", "10"
    assert main(["bench", *options]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [(row["implementation"], row["deterministic"], row["images"]) for row in rows] == [
        ("cvops", False, 1),
        ("cvops, deterministic", True, 1),
        ("cvops, 10x the input", False, 10),
    ]


def test_bench_compares_a_neighbour_with_its_workload(capsys, monkeypatch):
    def workload(queries, **marks):
        arguments = partial(_arguments, 1, [(4, 5)], queries)
        return replace(all_workloads()["attn_decoder"], make_arguments=arguments, peers={}, **marks)

    def rows(*options):
        assert main(["bench", "--json", "--device", "cpu", "--without", "python", *options]) == 0
        return {row["workload"]: row for row in json.loads(capsys.readouterr().out)["results"]}

    workloads = {"usual": workload(2), "longer": workload(8, near="usual")}
    monkeypatch.setattr(bench, "all_workloads", lambda: workloads)
    monkeypatch.setattr(bench, "_measure", lambda *_: {"forward_ms": 1, "step_ms": 3})
    assert list(rows()) == ["usual"]
    assert rows("--only", "longer") == rows("--all")
    assert rows("--all")["longer"]["step_cost"] == 0.25


def test_the_floor_moves_only_what_the_result_depends_on(monkeypatch):
    monkeypatch.setattr(floor, "_copy", lambda size, device: size)
    first_row = replace(all_workloads()["tin_shift"], function=lambda x: x[0] * 2)
    sizes = floor.floor_calls(first_row, [torch.ones(5, 10, requires_grad=True)])
    assert sizes == {"forward": 40 + 40, "step": 80 + 40 + 200}


@every_real_device
def test_peak_memory_counts_what_is_freed_again(device):
    peak = timing.peak_mib(lambda: torch.ones(2**24, device=device).shape, torch.device(device))
    if peak is None:
        pytest.skip("memory is measured on CUDA, and with glibc on Linux")
    assert peak == pytest.approx(64, abs=3)


def test_bench_as_a_table(capsys, tiny_workloads):
    assert main(["bench", "--only", "ti", "--device", "cpu", "--dtype", "float32", "bfloat16"]) == 0
    table = capsys.readouterr().out
    assert table.count("cvops (cpu backend)") == table.count("cvops (python backend)") == 2
    assert "refusing failed on tiny in float32: not on this device" in table


@pytest.mark.parametrize(
    ("backend", "rivals", "cells"),
    [
        ("cpu", [8, 5, 6, 7], "cpu grid_sample 2.000 5.000 2.5x"),
        ("cpu", [3, 5, 6, 7], "cpu plain PyTorch 2.000 3.000 1.5x"),
        ("python", [], "python none 2.000 - -"),
    ],
)
def test_quick_gives_an_op_one_line(capsys, monkeypatch, tiny_workloads, backend, rivals, cells):
    times = iter([2, *rivals])
    monkeypatch.setattr(bench, "_measure", lambda *_: {"forward_ms": next(times)})
    without = [] if rivals else ["--without", "grid_sample", "refusing", "forward_only"]
    with cvops.use_backend(backend):
        assert main(["bench", "--quick", "--device", "cpu", *without]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [x for x in lines if "float32" in x] == [f"ms_deform_attn float32 {cells}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--only", "nope"], "nothing starts with 'nope'; choose from "),
        (["bench", "--scale", "0"], "--scale is 0; expected 1 or more"),
        (["check", "--device", "gpu"], "cannot use the device 'gpu'"),
        (["check", "--device", "nn"], "cannot use the device 'nn'"),
        (["bench", "--device", "cpu:x"], "cannot use the device 'cpu:x'"),
    ],
)
def test_bad_options(capsys, arguments, message):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_scaling_keeps_the_first_image_and_its_boxes():
    features = torch.randn(2, 3, 8, 8, requires_grad=True)
    boxes = torch.tensor([[0.0, 0, 0, 4, 4], [1, 0, 0, 5, 5], [0, 1, 1, 6, 6]])
    pooled = cvops.roi_align(*scaling.first_image([features, boxes, 2]))
    assert pooled.requires_grad
    torch.testing.assert_close(pooled, cvops.roi_align(features, boxes, 2)[::2])


def test_check_claims_no_match_if_it_compared_nothing(capsys, monkeypatch):
    monkeypatch.delitem(backends()["cpu"].kernels, "tin_shift")
    assert main(["check", "--device", "cpu", "--only", "tin_shift"]) == 0
    assert "nothing was compared" in capsys.readouterr().out


def test_check_reports_a_kernel_of_no_op(capsys, monkeypatch):
    kernels = backends()["cpu"].kernels
    monkeypatch.setitem(kernels, "tinshift", kernels["tin_shift"])
    assert main(["check", "--device", "cpu", "--only", "tin_shift"]) == 1
    assert "a kernel for 'tinshift', but no op has that name" in capsys.readouterr().out


def test_bench_leaves_out_what_a_forced_backend_does_not_serve(capsys, monkeypatch):
    quick = ["bench", "--json", "--device", "cpu", "--without", "python", "--only"]
    served = replace(all_workloads()["upfirdn_small"], function=lambda x, *_: cvops.bias_act(x))
    workloads = {"served": served, "unserved": all_workloads()["upfirdn_small"]}
    monkeypatch.setattr(
        bench, "all_workloads", lambda: {x: replace(y, peers={}) for x, y in workloads.items()}
    )
    monkeypatch.setattr(timing, "_MAX_CALLS", 3)
    monkeypatch.delitem(backends()["cpu"].kernels, "upfirdn2d")
    with cvops.use_backend("cpu"):
        assert main([*quick, "served", "unserved"]) == 0
        output = capsys.readouterr()
        assert main([*quick, "unserved"]) == 2
    assert [row["workload"] for row in json.loads(output.out)["results"]] == ["served"]
    assert "left out unserved in float32: upfirdn2d: the cpu backend" in output.err
