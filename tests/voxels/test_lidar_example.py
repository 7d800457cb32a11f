"""examples/lidar.py"""

import runpy
from functools import partial, reduce
from xml.etree import ElementTree

import numpy as np
import pytest
from support import ROOT

LIDAR = runpy.run_path(str(ROOT / "examples/lidar.py"))


def test_it_draws_a_scans_pillars_and_picks(run_python, tmp_path):
    np.float32([[1, 1, 0, 9], [1.1, 1, 0, 9], [20, -3, 0, 9]]).tofile(tmp_path / "scan.bin")
    result = run_python([ROOT / "examples/lidar.py", "scan.bin"])
    assert result.stdout.startswith("drew 2 pillars")
    picture = ElementTree.parse(tmp_path / "lidar.svg")
    assert len({tuple(x.attrib.values()) for x in picture.iterfind("{*}circle")}) == 3


def sweep(columns):
    """Its 6,000 rows could be cut into rows of any of the usual lengths."""
    random = np.random.default_rng(0)
    xyz = random.normal(0, [15, 15, 1], (6000, 3))
    return np.hstack([xyz, random.uniform(0, 255, (6000, 1)), random.integers(32, size=(6000, 2))])[
        :, :columns
    ]


@pytest.mark.parametrize("columns", [3, 4, 5, 6])
@pytest.mark.parametrize("dtypes", ["f", "d", "fd"], ids=["float32", "float64", "widened"])
def test_a_raw_scans_form_is_found(tmp_path, columns, dtypes):
    rows = reduce(np.ndarray.astype, dtypes, sweep(columns))
    rows.tofile(tmp_path / "scan.bin")
    assert np.array_equal(LIDAR["read_scan"](tmp_path / "scan.bin", None, None), rows)


@pytest.mark.parametrize(
    ("name", "save"),
    [("a.npy", np.save), ("a.txt", np.savetxt), ("a.csv", partial(np.savetxt, delimiter=","))],
)
def test_other_files_in_map_coordinates(tmp_path, name, save):
    save(tmp_path / name, sweep(5) + np.array([5e5, 5.4e6, 300, 0, 0]))
    points = LIDAR["centred"](LIDAR["read_scan"](tmp_path / name, None, None))
    np.testing.assert_allclose(points, sweep(3), atol=0.5)


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("alike.bin", np.random.default_rng(0).random(6000, "f").tobytes(), "give --columns"),
        ("noise.bin", np.random.default_rng(0).bytes(4800), "give --dtype"),
        ("empty.bin", b"", "give --dtype"),
        ("scan.pcd", b"# .PCD v0.7 " * 4, "expected .bin, .npy"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_ambiguous_is_said(tmp_path, name, data, advice):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=advice):
        LIDAR["read_scan"](tmp_path / name, None, None)
