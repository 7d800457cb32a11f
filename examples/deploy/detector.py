"""A small lidar detector in the style of SECOND. As a script, it prints a scan's boxes."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cvops
from cvops.tools.workloads.points._scenes import street

REACH = 51.2  # metres, to each side of the sensor
LIMITS, VOXEL = (-REACH, -REACH, -3, REACH, REACH, 1), (0.2, 0.2, 0.25)  # as x, y and z
GRID = 16, 512, 512  # as z, y and x
MAP_SIDE = 64  # of the bird's-eye view, after three strides of 2
CAR = 3.9, 1.6  # the length and width that a box starts from
THRESHOLD = 0.502  # An empty part of the map scores 0.5.


def stage(inputs: int, outputs: int) -> cvops.SparseSequential:
    """Mixes neighbouring voxels, and then halves the grid."""
    return cvops.SparseSequential(
        cvops.SubMConv3d(inputs, outputs, 3, bias=False),
        nn.BatchNorm1d(outputs, momentum=None),
        nn.ReLU(),
        cvops.SparseConv3d(outputs, outputs, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm1d(outputs, momentum=None),
        nn.ReLU(),
    )


class Detector(nn.Module):
    """Maps points (N, 4) to boxes (K, 6), as x, y, length, width, angle and score."""

    centres: Tensor
    car: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.backbone = cvops.SparseSequential(stage(4, 16), stage(16, 32), stage(32, 32))
        self.head = nn.Sequential(
            nn.Conv2d(2 * 32, 32, 3, padding=1, bias=False),
            nn.ReLU(),
            nn.Conv2d(32, 6, 1, bias=False),
        )
        steps = (torch.arange(MAP_SIDE) + 0.5) * (2 * REACH / MAP_SIDE) - REACH
        self.register_buffer("centres", torch.cartesian_prod(steps, steps).flip(1))
        self.register_buffer("car", torch.tensor(CAR))

    def forward(self, points: Tensor) -> Tensor:
        voxels, cells, counts = cvops.voxelization(points, VOXEL, LIMITS, 5, 60_000)
        sites = F.pad(cells, (1, 0))  # The new first column is the batch index.
        x = cvops.SparseConvTensor(voxels.sum(1) / counts[:, None], sites, GRID, batch_size=1)
        birds_eye = self.backbone(x).dense().flatten(1, 2)
        shifts, scales, angles, logits = self.head(birds_eye)[0].flatten(1).T.split([2, 2, 1, 1], 1)
        boxes = torch.cat([self.centres + shifts, self.car * scales.exp(), angles], 1)
        scores = logits[:, 0].sigmoid()
        likely = (scores > THRESHOLD).nonzero()[:, 0]
        return cvops.nms_rotated(boxes[likely], scores[likely], iou_threshold=0.1)[0]


def build_detector() -> Detector:
    """The weights are random, and the same in every run. Load your own checkpoint here."""
    torch.manual_seed(0)
    detector = Detector()
    with torch.no_grad():
        detector(street(20_000, 4))  # This gives the batch norms their statistics.
    return detector.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", type=Path, help="float32 rows of x, y, z and intensity, as KITTI's")
    parser.add_argument("--generate", action="store_true", help="first create it, from a street")
    options = parser.parse_args()
    detector = build_detector()
    if options.generate:
        with options.scan.open("xb") as file:
            street(60_000, 4).numpy().tofile(file)
    points = np.fromfile(options.scan, np.float32).reshape(-1, 4)
    np.savetxt(sys.stdout, detector(torch.from_numpy(points)).numpy(), "%.4f")


if __name__ == "__main__":
    main()
