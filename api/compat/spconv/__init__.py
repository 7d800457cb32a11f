"""The sparse layers of `spconv.pytorch` 2.3. `cvops run` offers them under that name.

spconv's submodules are here too: `conv`, `core`, `functional`, `hash`, `modules`, `ops`, `pool`,
`tables` and `utils`.

The options that choose among spconv's own algorithms (`algo`, `fp32_accum` and
`large_kernel_fast_algo`) are accepted and change nothing. Sums are always at least float32.

Models trained with spconv depend on four of its quirks, so these layers have them too. A pointwise
weight is not transposed, a submanifold layer ignores its stride, a dilated transposed layer crops
its result, and a pooled maximum is at least 0.
"""

from cvops.compat.spconv import conv, pool
from cvops.compat.spconv import hash as hash
from cvops.compat.spconv import ops as ops
from cvops.compat.spconv._checkpoints import convert_state_dict
from cvops.compat.spconv.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvolution,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from cvops.compat.spconv.core import ConvAlgo, SparseConvTensor
from cvops.compat.spconv.functional import sparse_add
from cvops.compat.spconv.modules import (
    Identity,
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseModule,
    SparseReLU,
    SparseSequential,
    SparseSyncBatchNorm,
    ToDense,
    assign_name_for_sparse_modules,
)
from cvops.compat.spconv.pool import (
    SparseAvgPool,
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from cvops.compat.spconv.tables import AddTable, ConcatTable, JoinTable
from cvops.compat.spconv.utils import PointToVoxel, gather_features_by_pc_voxel_id

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "PointToVoxel",
    "RemoveGrid",
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "assign_name_for_sparse_modules",
    "convert_state_dict",
    "gather_features_by_pc_voxel_id",
    "sparse_add",
]

# Pickles of format version 2 look for these bases here.
_Inverse, _Regular, _MaxPool = conv._Inverse, conv._Regular, pool._MaxPool
_Submanifold, _Transposed = conv._Submanifold, conv._Transposed
