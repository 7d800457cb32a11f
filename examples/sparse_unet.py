"""Times a sparse U-Net for indoor segmentation, MinkUNet34C's size, on generated rooms.

Its blocks call `fused_sparse_conv`, so in evaluation each convolution's kernel also applies the
batch norm, the residual and the ReLU. Every call starts from bare indices.
"""

from __future__ import annotations

import argparse

import torch
from torch import Tensor, nn

import cvops
from cvops import SparseConvTensor, SparseSequential
from cvops.tools.timing import busy_ms, wall_ms
from cvops.tools.workloads.points._scenes import room

# The stem's width, and then each stage's, from the first level down to the fourth and up again.
WIDTHS, DEPTHS = (32, 32, 64, 128, 256, 256, 128, 96, 96), (2, 3, 4, 6, 2, 2, 2, 2)
LEVELS = 4


def normed(conv: nn.Module, channels: int) -> SparseSequential:
    """`SparseSequential` fuses these three by itself."""
    return SparseSequential(conv, nn.BatchNorm1d(channels), nn.ReLU())


class Block(cvops.SparseModule):
    def __init__(self, inputs: int, outputs: int, key: str) -> None:
        super().__init__()
        self.first = cvops.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=key)
        self.second = cvops.SubMConv3d(outputs, outputs, 3, bias=False, indice_key=key)
        self.first_norm, self.second_norm = nn.BatchNorm1d(outputs), nn.BatchNorm1d(outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        y = cvops.fused_sparse_conv(self.first, x, self.first_norm, activation=torch.relu)
        residual = self.skip(x.features)
        return cvops.fused_sparse_conv(self.second, y, self.second_norm, residual, torch.relu)


def stage(inputs: int, outputs: int, depth: int, level: int) -> SparseSequential:
    """The layers of one level share a key, so its rulebook is built once."""
    widths = [inputs] + [outputs] * (depth - 1)
    return SparseSequential(*(Block(width, outputs, f"level{level}") for width in widths))


class UNet(nn.Module):
    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.stem = normed(cvops.SubMConv3d(in_channels, WIDTHS[0], 5, bias=False), WIDTHS[0])
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level in range(LEVELS):
            inputs, outputs = WIDTHS[level : level + 2]
            halve = cvops.SparseConv3d(inputs, outputs, 2, 2, bias=False, indice_key=f"to{level}")
            blocks = stage(outputs, outputs, DEPTHS[level], level + 1)
            self.down.append(SparseSequential(normed(halve, outputs), blocks))
        for i, level in enumerate(reversed(range(LEVELS)), LEVELS):
            inputs, outputs = WIDTHS[i : i + 2]
            undo = cvops.SparseInverseConv3d(inputs, outputs, 2, f"to{level}", bias=False)
            self.up.append(normed(undo, outputs))
            self.merge.append(stage(outputs + WIDTHS[level], outputs, DEPTHS[i], level))

    def forward(self, x: SparseConvTensor) -> Tensor:
        skips = [self.stem(x)]
        for down in self.down:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
        return x.features


def scanned_rooms(count: int, voxel: float) -> SparseConvTensor:
    voxelize = cvops.Voxelization([voxel] * 3, (-4.2, -3.7, -1.5, 4.2, 3.7, 1.5), 0, 10**6)
    cells = (nn.functional.pad(voxelize(room(150_000))[1], (1, 0), value=i) for i in range(count))
    indices = torch.cat(list(cells))
    # Each level halves the grid, so its sides are rounded up for no site to be lost.
    shape = [side + -side % 2**LEVELS for side in voxelize.grid_size.tolist()[::-1]]
    return SparseConvTensor(torch.randn(len(indices), 6), indices, shape, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rooms", type=int, default=1)
    parser.add_argument("--voxel", type=float, default=0.05, help="a cell's side, in metres")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = torch.device(args.device)
    on_gpu = device.type == "cuda"
    model, scene = UNet(6).to(device), scanned_rooms(args.rooms, args.voxel).to(device)
    dtype = torch.float16 if on_gpu else torch.float32
    deployed, deployed_scene = UNet(6).to(device, dtype).eval(), scene.to(dtype)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=on_gpu):
            result = model(scene)
        model.zero_grad()
        result.sum(dtype=torch.float32).backward()

    @torch.no_grad()
    def prediction() -> None:
        deployed(deployed_scene)

    print(f"{len(scene.indices):,} sites on {device}, in {dtype}")
    # Once torch's profiler has run, every launch takes longer. So the wall times come first.
    walls = {call: wall_ms(call, device) for call in (step, prediction)}
    for call, wall in walls.items():
        busy = f", of which the GPU works {busy_ms(call):.2f}" if on_gpu else ""
        print(f"{call.__name__}: {wall:.2f} ms{busy}")


if __name__ == "__main__":
    main()
