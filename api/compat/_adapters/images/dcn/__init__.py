"""The extensions of deformable convolution, from DCNv2 to DCNv4."""

from __future__ import annotations

from importlib.util import find_spec
from types import ModuleType

from cvops.compat import Adapter, is_stand_in

_DEFORM_CONV = "cvops.compat._adapters._shared.deform_conv"
_DCNV4_PACKAGE = "cvops.compat._extensions.dcnv4_package"
_KNOWN = {"deform_conv": {"3c0d7bd63680"}, "modulated_deform_conv": {"040f42ec9db2"}}

adapter = Adapter(
    "dcn", "`DCNv3`, `DCNv4`, BasicSR's `deform_conv_ext`, and the `_ext` of CharlesShang's DCNv2."
)
adapter.extension("_ext", contents=f"{__name__}.dcnv2", if_importer_uses=["dcn_v2_"])
adapter.extension("basicsr.ops.dcn.deform_conv_ext", contents=_DEFORM_CONV)
adapter.build("deform_conv", contents=_DEFORM_CONV)
adapter.extension("DCNv3", contents=f"{__name__}.dcnv3")
adapter.extension("DCNv4.ext", contents=f"{__name__}.dcnv4")
adapter.package("DCNv4", contents=_DCNV4_PACKAGE)
adapter.package(
    *("DCNv4.functions", "DCNv4.functions.*", "DCNv4.modules", "DCNv4.modules.*"),
    contents=_DCNV4_PACKAGE,
    part_of="DCNv4",
)
# Importing this file of the real package needs a GPU of capability 7.0 to 9.0.
adapter.package(
    "DCNv4.functions.flash_deform_attn_func", contents=_DCNV4_PACKAGE, in_place_of={"efb9e75635a9"}
)


@adapter.patch("*.deform_conv")
def _basicsrs_functions(module: ModuleType) -> None:
    """BasicSR's two autograd Functions refuse CPU tensors before they reach the extension."""
    if not any(map(adapter.serves, vars(module).values())):
        return
    from cvops.compat._adapters._shared.deform_conv import divert_functions

    divert_functions(adapter, module, _KNOWN)


@adapter.patch("DCNv3")
def _version(module: ModuleType) -> None:
    """InternImage asks pkg_resources for the version that the extension's build installs."""
    if is_stand_in(module) and find_spec("pkg_resources"):
        import pkg_resources

        distribution = pkg_resources.Distribution("", None, "DCNv3", "1.1")
        adapter.replace(pkg_resources.working_set.by_key, distribution.key, distribution)
