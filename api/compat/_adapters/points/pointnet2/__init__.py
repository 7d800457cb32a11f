"""The extensions of PointNet++: that of erikwijmans/Pointnet2_PyTorch, and its descendants."""

from cvops.compat import Adapter

adapter = Adapter(
    "pointnet2", "`pointnet2_ops`, `pointnet2._ext`, and the batch and stack forms of OpenPCDet."
)
adapter.extension("pointnet2_ops._ext", contents=f"{__name__}.extension")
adapter.package("pointnet2_ops", contents={"__version__": "3.0.0"}, keeps_fallbacks=True)
adapter.package(
    "pointnet2_ops.pointnet2_utils", contents=f"{__name__}.utils", part_of="pointnet2_ops"
)

# This is the name in VoteNet, GraspNet and Mask3D. Only their build steps create its parent.
adapter.extension("pointnet2._ext", contents=f"{__name__}.extension")
adapter.package("pointnet2", contents={}, if_importer_uses=["pointnet2._ext"])

adapter.extension("*.pointnet2_batch_cuda", contents=f"{__name__}.batch")
# Only PV-RCNN++ calls the functions that are import-only.
adapter.extension(
    "*.pointnet2_stack_cuda",
    contents=f"{__name__}.stack",
    import_only=["vector_pool_*", "query_*_wrapper_stack"],
)
