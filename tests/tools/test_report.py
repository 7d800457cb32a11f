import json
from xml.etree import ElementTree

import pytest

from cvops.tools.maintainers import report


@pytest.fixture
def printed(tmp_path, capsys):
    times = {"cvops": (2, 5), "floor": (1, 4), "python": (3, 6), "a&b": (8, 50), "c": (20, 15)}
    results = [
        {"workload": workload, "dtype": "float32", "implementation": name}
        | {"forward_ms": forward, "step_ms": step}
        for workload in ("nms", "other")
        for name, (forward, step) in times.items()
    ]
    path = tmp_path / "run.json"
    path.write_text(json.dumps({"machine": {"device": "CPU", "threads": 2}, "results": results}))

    def run(form):
        report.main([form, str(path)])
        return capsys.readouterr().out

    return run


def test_the_chart_shows_each_phases_fastest_rival(printed):
    texts = set(ElementTree.fromstring(printed("chart")).itertext())
    assert {"CPU, 2 threads", "4.0× a&b", "3.0× c"} <= texts


def test_the_table(printed):
    assert "| `other` | 2.00 | 5.00 | 2.00 | 1.25 | 4.0× a&b | 3.0× c |" in printed("table")


def test_a_headline_speed_up_stands_only_in_the_headline_table(printed):
    assert printed("headline").splitlines()[2:] == ["| NMS | `nms` | 4.0× a&b | 3.0× c |"]
    link = "[headline](../benchmarks.md#single-ops)"
    assert f"| `nms` | 2.00 | 5.00 | 2.00 | 1.25 | {link} | {link} |" in printed("table")


def test_a_gpu_is_compared_by_busy_time_with_recorded_rivals_too(tmp_path, capsys):
    results = [
        {"workload": "nms", "dtype": "float32", "implementation": name}
        | {"forward_ms": 100, "forward_busy_ms": busy, "peak_mib": 10 * busy}
        for name, busy in {"cvops": 2, "timed": 10}.items()
    ]
    run, recorded = tmp_path / "run.json", tmp_path / "rivals.tsv"
    run.write_text(json.dumps({"machine": {"device": "GPU"}, "results": results}))
    lines = "workload dtype impl forward_busy_ms", "nms float32 timed 1", "nms float32 apart 6"
    recorded.write_text("\n".join(lines).replace(" ", "\t"))
    report.main(["headline", str(run), "--recorded", str(recorded)])
    tables = capsys.readouterr().out
    assert "| NMS | `nms` | 3.0× apart |" in tables
    assert "| NMS | 20.0 | timed 100 |" in tables


def test_the_raw_rows(printed):
    assert printed("rows").splitlines()[1] == "nms\tfloat32\tcvops\t2\t5\tnan\tnan\tnan"
