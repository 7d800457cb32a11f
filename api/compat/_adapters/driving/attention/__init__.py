"""The attention of SparseDrive and Sparse4D, and that of MapTR."""

from cvops.compat import Adapter

adapter = Adapter(
    "driving-attention", "`deformable_aggregation_ext` and `GeometricKernelAttention`."
)
adapter.extension("*.deformable_aggregation_ext", contents=f"{__name__}.aggregation")
adapter.extension("GeometricKernelAttention", contents=f"{__name__}.geometric_kernel")
