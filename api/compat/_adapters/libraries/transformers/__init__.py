"""The deformable attention of Hugging Face transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from cvops.compat import Adapter
from cvops.compat._fingerprint import fingerprint_if_defined

adapter = Adapter("transformers", "The deformable attention of Hugging Face transformers.")

_CORE = "MultiScaleDeformableAttention"
_FUNCTION = "multi_scale_deformable_attention"
# These are the versions of transformers 4.46 to 5.27.
_KNOWN_CORES = {"220e84afb4d1"}
_KNOWN_FUNCTIONS = {
    _FUNCTION: {"72c59e8f51d4"},
    f"{_FUNCTION}_v2": {"cfeffcfeaa94", "d250dac42468"},
}
# These layers, from version 5.1, build their locations as the fused op does. Any other layer still
# reaches cvops through the class or the function that it calls.
_FUSED_LAYERS = {
    **dict.fromkeys(["7234d37b2ec0", "2a76960bd695", "5ec6b09a1ca9"], "deformable_detr"),
    "8c4a398cd2fe": "mask2former",
    **dict.fromkeys(["dab91ad3103c", "4fc2dd08cf16"], "oneformer"),
}


@adapter.patch("transformers.models.*.modeling_*")
def _attention(module: ModuleType) -> None:
    # Up to version 4.50, this name is that of a compiled extension.
    core = vars(module).get(_CORE)
    has_core = isinstance(core, type) and core.__module__ == module.__name__
    functions = [
        name
        for name in _KNOWN_FUNCTIONS
        if getattr(vars(module).get(name), "__globals__", None) is vars(module)
    ]
    if not (has_core or functions):
        return
    for name in functions:
        adapter.require_known(module, [name], _KNOWN_FUNCTIONS[name])
    if has_core:
        adapter.require_known(module, [f"{_CORE}.forward"], _KNOWN_CORES)
    from cvops.compat._adapters._shared.grid_sample_attention import attend, attend_v2
    from cvops.compat._adapters.libraries.transformers import layers

    for name in functions:
        _divert_in_place(module, name, attend if name == _FUNCTION else attend_v2)
    if has_core:
        adapter.divert(
            core, "forward", layers.core, needs_native="ms_deform_attn", exports_nodes=True
        )
    for name, layer in list(vars(module).items()):
        if name.endswith("MultiscaleDeformableAttention") and isinstance(layer, type):
            digest = fingerprint_if_defined(str(module.__file__), [f"{name}.forward"])
            if kind := _FUSED_LAYERS.get(digest or ""):
                inner = vars(module)[_CORE].forward if has_core else vars(module)[_FUNCTION]
                ours = partial(getattr(layers, kind), module, inner)
                adapter.divert(
                    layer, "forward", ours, needs_native="ms_deform_attn", exports_nodes=True
                )


def _divert_in_place(module: ModuleType, name: str, ours: Callable[..., Any]) -> None:
    """Diverts a function that models which are built already may hold a reference to.

    The function object stays, and gets the code of `_hand_over`, while a copy of it is diverted.
    """
    theirs, holder = vars(module)[name], ModuleType(module.__name__)
    vars(holder)[name] = FunctionType(theirs.__code__, vars(module), name, theirs.__defaults__)
    adapter.divert(holder, name, ours, needs_native="ms_deform_attn", exports_nodes=True)
    adapter.replace(module, "_cvops_attend", vars(holder)[name], in_importers=False)
    adapter.replace(
        theirs, "__code__", (_hand_over if name == _FUNCTION else _hand_over_v2).__code__
    )


# The code of the two functions below finds this name among the globals of transformers' module.
_cvops_attend: Any = None


def _hand_over(
    value: Any, value_spatial_shapes: Any, sampling_locations: Any, attention_weights: Any
) -> Any:
    return _cvops_attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def _hand_over_v2(
    value: Any,
    value_spatial_shapes: Any,
    sampling_locations: Any,
    attention_weights: Any,
    num_points_list: Any,
    method: Any,
) -> Any:
    return _cvops_attend(
        value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method
    )
