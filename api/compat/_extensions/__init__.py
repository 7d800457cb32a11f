"""The modules by which stored pickles name what stand-ins hand to programs."""

import importlib
import sys

# A model that was pickled under release c222840 names an extension's function by the module on the
# left. Later pickles name the module on the right, so this table never grows.
_NAMED_BY_OLD_PICKLES = {
    "_mmcv_points": "libraries.mmcv.extension_points",
    "_versions": "_shared.versions",
    "attention": "_shared.attention",
    "dcnv2": "images.dcn.dcnv2",
    "dcnv3": "images.dcn.dcnv3",
    "dcnv4": "images.dcn.dcnv4",
    "deform_conv": "_shared.deform_conv",
    "mmcv": "libraries.mmcv.extension",
    "pointnet2": "points.pointnet2.extension",
    "stylegan2": "images.stylegan.rosinality",
}

for _old, _new in _NAMED_BY_OLD_PICKLES.items():
    sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"cvops.compat._adapters.{_new}")
