"""Registers the plans of the voxel ops."""

from cvops.backends.common.core.native import planned, register

for _op in "voxel_cells", "fill_voxels", "distinct_cells":
    register(_op, planned(_op))
