"""examples/lidar.py"""

from xml.etree import ElementTree

import numpy as np
from support import ROOT


def test_it_draws_a_scans_pillars_and_picks(run_python, tmp_path):
    np.float32([[1, 1, 0, 9], [1.1, 1, 0, 9], [20, -3, 0, 9]]).tofile(tmp_path / "scan.bin")
    result = run_python([ROOT / "examples/lidar.py", "scan.bin"])
    assert result.stdout.startswith("drew 2 pillars")
    picture = ElementTree.parse(tmp_path / "lidar.svg")
    assert len({tuple(x.attrib.values()) for x in picture.iterfind("{*}circle")}) == 3
