"""Every foreign module that cvops hooks, and the module of `cvops.compat` that serves it.

Under `cvops run`, Python loads this module, `_stand_in` and `_import_hook` as it starts. So these
three import neither torch nor the rest of cvops.
"""

from __future__ import annotations

from typing import Literal, NamedTuple


class Row(NamedTuple):
    """What to do when a matching module is imported or built. `kind` is one of these:

    - "extension": a compiled module gets the functions in the target's `__all__`. If the module is
      absent, a stand-in gets them.
    - "common name": an absent module gets a stand-in, but an existing one is left alone, since it
      may be unrelated.
    - "package": the target stands in for a package that is absent, or that the user asks to
      replace.
    - "replacement": the target stands in for the module, even if that exists.
    - "build": `torch.utils.cpp_extension.load` of that name returns a stand-in.
    - "patch": once the module has run, the target's `_patch` is called with it.
    """

    hook: str  # as `--without` or `--add` spells it
    kind: Literal["extension", "common name", "package", "replacement", "build", "patch"]
    name: str  # a regular expression
    target: str


_ANYWHERE = r"(.*\.)?"  # projects copy these modules into packages of their own
_TORCHVISION = r"torchvision\.ops\.(boxes|deform_conv|poolers|(ps_)?roi_align|(ps_)?roi_pool)"
_NVIDIA = _ANYWHERE + r"torch_utils\.ops\.(bias_act|filtered_lrelu|upfirdn2d)"
_DEFORM_CONV = r"(?!mmcv\.|torchvision\.|detectron2\.)" + _ANYWHERE + "deform_conv"
# This module is always replaced, since importing the original needs a GPU of capability 7.0 to 9.0.
_FLASH_ATTENTION = r"DCNv4\.functions\.flash_deform_attn_func"
_SPCONV = r"spconv(\.(constants|core|utils|pytorch(\.(conv|core|modules|pool))?))?"

ROWS = [
    Row("mmcv", "extension", r"mmcv\._ext", "_extensions.mmcv"),
    Row("mmcv", "patch", r"mmcv(\.ops\.\w+)?", "mmcv"),
    Row("mmcv-onnx", "patch", r"mmcv\.ops\.\w+", "_extensions.mmcv_onnx"),
    Row("mmcv", "patch", r"mmdet\..*\.single_level_roi_extractor", "_extensions.pyramids"),
    Row("transformers", "patch", r"transformers\.models\.\w+\.modeling_\w+", "transformers"),
    Row("flops", "patch", r"fvcore\.nn\.flop_count", "flops"),
    Row("flops", "patch", r"mmengine\.analysis\.complexity_analysis", "flops"),
    Row("torchvision", "patch", _TORCHVISION, "_extensions.torchvision"),
    Row("attention", "extension", "MultiScaleDeformableAttention", "_extensions.attention"),
    Row("attention", "extension", r"groundingdino\._C", "_extensions.attention"),
    Row("attention", "patch", r"groundingdino\..*\.ms_deform_attn", "_extensions.attention"),
    Row("detectron2", "extension", r"detectron2\._C", "_extensions.detectron2"),
    Row("detectron2", "patch", r"detectron2\.evaluation\.fast_eval_api", "_extensions.detectron2"),
    Row("detectron2", "patch", r"detectron2\.layers\.deform_conv", "_extensions.deform_conv"),
    Row("detectron2", "patch", r"detectron2\.modeling\.poolers", "_extensions.pyramids"),
    Row("dcn", "common name", "_ext", "_extensions.dcnv2"),
    Row("dcn", "extension", r"basicsr\.ops\.dcn\.deform_conv_ext", "_extensions.deform_conv"),
    Row("dcn", "build", "deform_conv", "_extensions.deform_conv"),
    Row("dcn", "patch", _DEFORM_CONV, "_extensions.deform_conv"),
    Row("dcn", "extension", "DCNv3", "_extensions.dcnv3"),
    Row("dcn", "extension", r"DCNv4\.ext", "_extensions.dcnv4"),
    Row("dcn", "package", r"DCNv4(\.(functions|modules)(\.\w+)?)?", "_extensions.dcnv4_package"),
    Row("dcn", "replacement", _FLASH_ATTENTION, "_extensions.dcnv4_package"),
    Row("stylegan", "extension", r"basicsr\.ops\.\w+\.fused_act_ext", "_extensions.stylegan2"),
    Row("stylegan", "extension", r"basicsr\.ops\.\w+\.upfirdn2d_ext", "_extensions.stylegan2"),
    Row("stylegan", "common name", r"basicsr\.version", "_extensions.basicsr_version"),
    Row("stylegan", "build", "fused|upfirdn2d", "_extensions.stylegan2"),
    Row("stylegan", "patch", _ANYWHERE + "(fused_act|upfirdn2d)", "_extensions.stylegan2"),
    Row("stylegan", "patch", _NVIDIA, "_extensions.nvidia"),
    Row("pointnet2", "extension", r"pointnet2_ops\._ext", "_extensions.pointnet2"),
    Row("spconv", "package", _SPCONV, "_extensions.spconv"),
    Row("spconv", "package", r"cumm(\.tensorview)?", "_extensions.spconv"),
]

OPTIONAL = ("mmcv-onnx",)  # applied only if asked for
HOOKS = tuple(dict.fromkeys(row.hook for row in ROWS if row.hook not in OPTIONAL))
REPLACEABLE = ("spconv",)
