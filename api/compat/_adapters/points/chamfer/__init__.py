"""The extensions of GRNet, which PoinTr, Point-MAE and other models of completion have copied."""

from cvops.compat import Adapter

adapter = Adapter("chamfer", "The extension `chamfer`, and those that PoinTr only imports.")
adapter.extension("chamfer", contents=f"{__name__}.extension", if_importer_uses=["chamfer.forward"])

# PoinTr's package imports these for GRNet, and for one optional metric.
for _name in "cubic_feature_sampling", "emd", "gridding", "gridding_distance":
    adapter.extension(
        _name, contents={}, if_importer_uses=[f"{_name}.backward"], import_only=["*ward"]
    )
