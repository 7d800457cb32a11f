"""detectron2, which runs from a clone whose extension is not built."""

from __future__ import annotations

import importlib
import os
import sys
from functools import partial, wraps
from types import ModuleType

from cvops.compat import Adapter, is_stand_in

adapter = Adapter(
    "detectron2",
    "`detectron2._C`, `torch.ops.detectron2`, and the configurations of the model zoo.",
)
adapter.extension("detectron2._C", contents=f"{__name__}.extension")

# These are the latest versions in detectron2's history.
_KNOWN_EVALUATORS = {"05c9e980f1c2", "f011f521b9f0", "606ce63b3119"}
_KNOWN_FUNCTIONS = {
    "deform_conv": {"a72d9ae047cb", "03fc3fbc27df", "e89f4709d09f"},
    "modulated_deform_conv": {"135ded743997", "297b01559a86", "6e96effb60a7"},
}
_KNOWN_LAYERS = {"978c64b41dea", "7c42f699987b"}
_KNOWN_LOOKUPS = {"9107e82414b0"}
_KNOWN_POOLERS = {
    "add372c83af8",
    "f3a5ac469450",
    "a3601ab2a5f1",
    "8dbf0568e572",
    "5575ae57534f",
    "f306cae2ed49",
}


@adapter.patch("detectron2._C")
def _operators(module: ModuleType) -> None:
    """Importing the extension also registers `torch.ops.detectron2`."""
    if not adapter.serves(module):
        return
    from cvops.compat._adapters._shared import versions
    from cvops.compat._adapters.images.detectron2.extension import register_operators

    adapter.on_uninstall(register_operators()._destroy)
    if is_stand_in(module):
        # If has_cuda() were true, collect_env would inspect the module's binary, and there is none.
        vars(module).update(
            get_compiler_version=versions.compiler,
            get_cuda_version=versions.cuda,
            has_cuda=lambda: False,
        )


@adapter.patch("detectron2.evaluation.fast_eval_api")
def _evaluation(module: ModuleType) -> None:
    """Falls back to pycocotools, which gives the results of the extension's COCO evaluation."""
    if is_stand_in(sys.modules.get("detectron2._C")):
        adapter.require_known(module, ["COCOeval_opt"], _KNOWN_EVALUATORS)
        plain = type("COCOeval_opt", (module.COCOeval,), {"__module__": module.__name__})
        adapter.replace(module, "COCOeval_opt", plain)


@adapter.patch("detectron2.layers.deform_conv")
def _deformable_functions(module: ModuleType) -> None:
    """The two autograd Functions have no backward pass for CPU tensors."""
    if not any(map(adapter.serves, vars(module).values())):
        return
    from cvops.compat._adapters._shared.deform_conv import divert_functions

    # If the adapter was uninstalled since this module ran, this brings the operators back.
    importlib.import_module("detectron2._C")
    divert_functions(adapter, module, _KNOWN_FUNCTIONS)


@adapter.patch("detectron2.modeling.poolers")
def _pyramid(module: ModuleType) -> None:
    adapter.require_known(module, ["ROIPooler.forward"], _KNOWN_POOLERS)
    layers = sys.modules["detectron2.layers.roi_align"]
    adapter.require_known(layers, ["ROIAlign.forward"], _KNOWN_LAYERS)
    from cvops.compat._adapters._shared.pyramids import of_detectron2

    ours = partial(of_detectron2, module, layers.ROIAlign, module.assign_boxes_to_levels)
    adapter.divert(module.ROIPooler, "forward", ours, needs_native="pyramid_roi_align")


@adapter.patch("detectron2.model_zoo.model_zoo")
def _configurations(module: ModuleType) -> None:
    """The build step links the clone's `configs` folder into the package, where the zoo looks."""
    package = os.path.dirname(os.path.realpath(module.__file__ or ""))
    folder = os.path.normpath(os.path.join(package, "..", "..", "configs"))
    if os.path.isdir(os.path.join(package, "configs")) or not os.path.isdir(folder):
        return
    adapter.require_known(module, ["get_config_file"], _KNOWN_LOOKUPS)
    original = module.get_config_file

    @wraps(original)
    def get_config_file(config_path: str) -> str:
        path = os.path.join(folder, config_path)
        return path if os.path.exists(path) else original(config_path)

    adapter.replace(module, "get_config_file", get_config_file)
