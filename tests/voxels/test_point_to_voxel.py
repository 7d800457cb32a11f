"""spconv's `PointToVoxel`, against a loop over the points."""

import numpy as np
import pytest
import torch
from support import every_real_backend

from cvops.compat.spconv import PointToVoxel, gather_features_by_pc_voxel_id


def by_a_loop(points, size, bounds, max_voxels, max_points):
    size, (low, high) = np.float32(size), np.float32(bounds).reshape(2, -1)
    sides, members, voxel_of_point = np.round((high - low) / size), {}, []
    for point in points:
        cell = np.floor((point[: len(size)] - low) / size)
        key = tuple(cell[::-1].tolist())
        is_inside = ((cell >= 0) & (cell < sides)).all()
        if is_inside and (key in members or len(members) < max_voxels):
            members.setdefault(key, []).append(point)
        voxel_of_point.append(list(members).index(key) if key in members else -1)
    kept = [np.float32(each[:max_points]) for each in members.values()]
    return kept, [list(key) for key in members], voxel_of_point


@every_real_backend
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_takes_the_points_in_order(tensor, axes, dtype):
    size, bounds = [0.3, 0.7, 1, 0.9][:axes], [-1] * axes + [1.1] * axes
    points = tensor(torch.randn(400, axes + 1) * 0.7, dtype)
    points[7, 0] = torch.nan
    for max_voxels, empty_mean in (5, True), (1000, False):
        voxelize = PointToVoxel(size, bounds, axes + 1, max_voxels, 3, points.device)
        results = voxelize.generate_voxel_with_id(points, empty_mean=empty_mean)
        torch.testing.assert_close(voxelize(points, empty_mean=empty_mean), results[:3])
        assert [x.dtype for x in results] == [torch.float32, torch.int32, torch.int32, torch.int64]
        voxels, cells, counts, voxel_of_point = (x.cpu() for x in results)
        kept, *expected = by_a_loop(points.cpu().numpy(), size, bounds, max_voxels, 3)
        assert [cells.tolist(), voxel_of_point.tolist()] == expected
        assert counts.tolist() == [len(each) for each in kept]
        for voxel, each in zip(voxels, kept):
            padding = [each.mean(0) * empty_mean] * (3 - len(each))
            np.testing.assert_allclose(voxel, [*each, *padding], atol=1e-6)


@pytest.mark.parametrize("axes", [2, 3, 4])
@pytest.mark.parametrize("count", [0, 2])
def test_a_cloud_with_no_point_inside(axes, count):
    voxelize = PointToVoxel([1] * axes, [0] * axes + [2] * axes, 4, 9, 5)
    voxels, cells, _, voxel_of_point = voxelize.generate_voxel_with_id(-torch.ones(count, 4))
    assert (voxels.shape, cells.shape) == ((0, 5, 4), (0, axes))
    assert gather_features_by_pc_voxel_id(cells, voxel_of_point, 9).tolist() == [[9] * axes] * count


def test_the_grid_has_x_last():
    voxelize = PointToVoxel([0.5, 0.25, 1], [0, -4, -3, 7, 4, 1], 3, 9, 5)
    assert (voxelize.grid_size, voxelize.grid_stride) == ([4, 32, 14], [448, 14, 1])
    assert (voxelize.vsize, voxelize.coors_range) == ([1, 0.25, 0.5], [-3, -4, 0, 1, 4, 7])


def test_gathering_passes_gradients_to_the_voxels():
    features = torch.ones(2, 1, requires_grad=True)
    gather_features_by_pc_voxel_id(features, torch.tensor([1, -1, 1])).sum().backward()
    assert features.grad.tolist() == [[0], [2]]


def test_mistakes():
    with pytest.raises(ValueError, match="got 3 sizes, 4 bounds"):
        PointToVoxel([1, 1, 1], [0, 0, 1, 1], 3, 9, 5)
    with pytest.raises(ValueError, match="expected positive sizes"):
        PointToVoxel([1, 0], [0, 0, 1, 1], 3, 9, 5)
    with pytest.raises(
        ValueError, match=r"pc has shape \(2, 4\); expected \(N, num_point_features=3"
    ):
        PointToVoxel([1, 1], [0, 0, 1, 1], 3, 9, 5)(torch.ones(2, 4))
    with pytest.raises(ValueError, match="pc is on cpu; expected cuda"):
        PointToVoxel([1, 1], [0, 0, 1, 1], 3, 9, 5, torch.device("cuda"))(torch.ones(2, 3))
