"""Samples and voxelizes a lidar scan, or a generated street, and draws it from above."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import cvops
from cvops.tools.workloads.points._scenes import street

REACH, PILLAR = 50.0, 0.5  # metres
WIDTHS = range(3, 9)  # of a raw file's rows


def raw_dtype(data: bytes) -> str:
    """Read with the wrong dtype, most numbers are absurdly large or small."""

    def is_plausible(dtype: str) -> bool:
        sizes = np.abs(np.frombuffer(data, dtype, len(data) // np.dtype(dtype).itemsize))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return len(sizes) > 0 and np.mean((sizes > 1e-9) & (sizes < 1e8)) > 0.95

    # A float64 that was once a float32 ends in 29 zero bits, and may look like two plausible ones.
    low_words = np.frombuffer(data, "<u4", len(data) // 4)[::2]
    if (low_words % 2**29).any() and is_plausible("<f4"):
        return "float32"
    if is_plausible("<f8"):
        return "float64"
    raise ValueError("its numbers look like neither float32 nor float64; give --dtype")


def raw_columns(values: np.ndarray) -> int:
    """Only with rows of the right length do the columns, such as z and intensity, differ."""
    widths = [width for width in WIDTHS if len(values) % width == 0]
    if not widths:
        raise ValueError(f"its {len(values)} numbers are not rows of 3 to 8; give --columns")
    ranks = np.stack([np.sort(x).searchsorted(x) for x in (values, np.abs(values))])
    # The share of the ranks' variance that lies between the columns, beyond chance.
    between = {
        width: ranks.reshape(2, -1, width).mean(1).var(1).sum() / (ranks.var(1).sum() or 1)
        - (width - 1) / len(values)
        for width in widths
    }
    best = max(between.values())
    likely = [width for width in widths if between[width] > 0.8 * best or best < 0.02]
    if any(width % likely[0] for width in likely) or (best < 0.02 and len(likely) > 1):
        raise ValueError(f"its rows may have any of {likely} numbers; give --columns")
    return likely[0]


def read_scan(path: Path, columns: int | None, dtype: str | None) -> Tensor:
    """Rows that start with x, y and z."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        rows = np.load(path)
        rows = np.stack([rows[name] for name in "xyz"], -1) if rows.dtype.names else rows
    elif suffix in (".csv", ".txt", ".xyz"):
        rows = np.loadtxt(
            path, delimiter="," if suffix == ".csv" else None, ndmin=2, encoding="utf-8-sig"
        )
    elif suffix == ".bin" or (columns and dtype):
        data = path.read_bytes()
        values = np.frombuffer(data, dtype or raw_dtype(data))
        width = columns or raw_columns(values)
        if len(values) % width:
            raise ValueError(f"its {len(values)} numbers are not rows of {width}")
        rows = values.reshape(-1, width)
    else:
        raise ValueError("expected .bin, .npy, .csv, .txt or .xyz, or both --columns and --dtype")
    if rows.ndim != 2 or not len(rows) or not 3 <= rows.shape[1] <= (columns or 32):
        raise ValueError(f"it has shape {rows.shape}; expected rows that start with x, y and z")
    return torch.from_numpy(rows.astype(np.float64))


def centred(points: Tensor) -> Tensor:
    """A scan in map coordinates is moved to the origin, where a sensor's own scan lies."""
    xyz = points[:, :3]
    middle = xyz.nanmedian(0).values
    return xyz - middle if middle.abs().max() > REACH or middle[2].abs() > 5 else xyz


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
    parser.add_argument("scan", nargs="?", type=Path, help=".bin, .npy, .csv, .txt or .xyz")
    parser.add_argument("--columns", type=int, help="of a raw file: 4 for KITTI, 5 for nuScenes")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="of a raw file")
    parser.add_argument("--output", type=Path, default=Path("lidar.svg"))
    options = parser.parse_args()
    try:
        scan = options.scan and read_scan(options.scan, options.columns, options.dtype)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.scan}: {error}")
    try:
        points = centred(street(60_000) if scan is None else scan)
        limits = -REACH, -REACH, -5, REACH, REACH, 5
        _, cells, counts = cvops.voxelization(points, (PILLAR, PILLAR, 10), limits, 16, 40_000)
        picks = points[cvops.furthest_point_sample(points[None], 512)[0]]
        options.output.write_text(drawing(cells, counts, picks), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if scan is not None:
        print(f"read {len(scan)} rows of {scan.shape[1]} numbers", file=sys.stderr)
    print(f"drew {len(cells)} pillars and {len(picks)} of {len(points)} points in {options.output}")


if __name__ == "__main__":
    main()
