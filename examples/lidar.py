"""Samples and voxelizes a lidar scan, or a generated street, and draws it from above."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import cvops
from cvops.tools.workloads.points._scenes import street

REACH, PILLAR = 50.0, 0.5  # metres


def read_scan(path: Path, columns: int) -> Tensor:
    values = np.fromfile(path, "<f4")
    if not len(values) or len(values) % columns:
        raise ValueError(f"{path} has {len(values)} numbers, which are not rows of {columns}")
    return torch.from_numpy(values).view(-1, columns)


def drawing(cells: Tensor, counts: Tensor, picks: Tensor) -> str:
    """In units of pillars, which are darker where they hold more."""
    side = 2 * REACH / PILLAR
    pillars = [
        f'<rect x="{x}" y="{y}" width="1" height="1" opacity="{min(0.2 + n / 20, 1):.2f}"/>'
        for (_, y, x), n in zip(cells.tolist(), counts.tolist())
    ]
    dots = [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="0.5" fill="crimson"/>'
        for x, y in ((picks[:, :2] + REACH) / PILLAR).tolist()
    ]
    view = f'viewBox="0 0 {side} {side}" transform="scale(1 -1)"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {view}>'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([start, paper, *pillars, *dots, "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help="float32 rows that start with x, y, z")
    parser.add_argument("--columns", type=int, default=4, help="4 for KITTI, 5 for nuScenes")
    parser.add_argument("--output", type=Path, default=Path("lidar.svg"))
    options = parser.parse_args()
    try:
        points = read_scan(options.scan, options.columns) if options.scan else street(60_000)
        limits = -REACH, -REACH, -5, REACH, REACH, 5
        _, cells, counts = cvops.voxelization(points, (PILLAR, PILLAR, 10), limits, 16, 40_000)
        picks = points[cvops.furthest_point_sample(points[None, :, :3], 512)[0]]
        options.output.write_text(drawing(cells, counts, picks), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"drew {len(cells)} pillars and {len(picks)} of {len(points)} points in {options.output}")


if __name__ == "__main__":
    main()
