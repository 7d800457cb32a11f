"""The extensions of StyleGAN: those of rosinality's port, and NVIDIA's plugins."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType

from cvops.compat import Adapter, Declined

adapter = Adapter(
    "stylegan",
    "`fused` and `upfirdn2d` of StyleGAN2's ports and BasicSR, and NVIDIA's plugins.",
)
adapter.extension(
    "basicsr.ops.*.fused_act_ext", "basicsr.ops.*.upfirdn2d_ext", contents=f"{__name__}.rosinality"
)
adapter.build("fused", "upfirdn2d", contents=f"{__name__}.rosinality")
# BasicSR's package imports this module, which its build step writes.
adapter.package("basicsr.version", contents={"__gitsha__": "unknown", "__version__": "unknown"})

adapter.build("bias_act_plugin", contents=f"{__name__}.nvidia:BIAS_ACT_PLUGIN", importable=True)
adapter.build("upfirdn2d_plugin", contents=f"{__name__}.nvidia:UPFIRDN2D_PLUGIN", importable=True)
# This plugin exchanges packed signs with its wrapper, so only the wrapper is served. A wrapper that
# cvops does not know builds the plugin as usual.
adapter.build("filtered_lrelu_plugin", contents={})

# These are the versions in the histories of rosinality/stylegan2-pytorch and BasicSR.
_ROSINALITYS = {
    "fused_leaky_relu": {
        "60e92a50c5fc",
        "8d13d477dfad",
        "8420c552beff",
        "f7f5dae71814",
        "2293495d5a2f",
        "dceeb4957fd6",
        "697bb6925b63",
    },
    "upfirdn2d": {"caee3d607138", "9c2381af5880", "b215ab32811e", "9f0ec5d6818a", "544dd2bf95ac"},
}
# These are the versions of StyleGAN3 and EG3D, and of StyleGAN2-ADA.
_NVIDIAS = {
    "bias_act": {"8a442c9f7a5c", "88a4c336ac7e"},
    "upfirdn2d": {"95f96ca98dc8", "a551014138d6"},
    "filtered_lrelu": {"929ad127d4ba"},
}


@adapter.patch("*.fused_act", "*.upfirdn2d")
def _rosinalitys_wrappers(module: ModuleType) -> None:
    """On the CPU these run plain PyTorch, and never reach the extension."""
    name = "fused_leaky_relu" if module.__name__.endswith("fused_act") else "upfirdn2d"
    defines_it = getattr(vars(module).get(name), "__module__", None) == module.__name__
    is_nvidias = "torch_utils.ops." in module.__name__
    if is_nvidias or not (defines_it and any(map(adapter.serves, vars(module).values()))):
        return
    adapter.require_known(module, [name], _ROSINALITYS[name])
    from cvops.compat import stylegan2

    adapter.divert(module, name, getattr(stylegan2, name))


@adapter.patch(*(f"*.torch_utils.ops.{name}" for name in _NVIDIAS))
def _nvidias_wrappers(module: ModuleType) -> None:
    """Off CUDA these run plain PyTorch, and never reach their plugins."""
    package, _, name = module.__name__.rpartition(".")
    _require_nvidias(module, name)
    if name == "filtered_lrelu":  # It is defined as a chain of the other two.
        for other in "bias_act", "upfirdn2d":
            if f"{package}.{other}" not in sys.modules:
                raise Declined(f"it does not use the {other} beside it")
            _require_nvidias(sys.modules[f"{package}.{other}"], other)
    from cvops.compat._adapters.images.stylegan import nvidia

    ours = getattr(nvidia, name)
    if name == "bias_act":
        functions = {act: spec["func"] for act, spec in module.activation_funcs.items()}
        ours = partial(ours, module, functions)
    adapter.divert(module, name, ours)
    # Where the original still runs, as in an export, it takes its plain PyTorch path.
    adapter.replace(module, "_init", lambda: False)


def _require_nvidias(module: ModuleType, name: str) -> None:
    # `_init` only builds the plugin, and copies of these files often change its compiler's flags.
    names = [name, "activation_funcs"] if name == "bias_act" else [name]
    adapter.require_known(module, names, _NVIDIAS[name], ignore=["_init"])
