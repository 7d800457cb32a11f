"""The known causes of failure in other people's programs, and their cures.

Each is known by the start of an exception's last line, "TYPE: TEXT". A pattern lists only what is
certain, since a wrong diagnosis costs the user more time than none.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cvops.compat import adapters
from cvops.compat._rule import Kind
from cvops.tools.scan import describe_missing
from cvops.tools.scan.packages import compiled_package, has_usual_name
from cvops.tools.wrapper import settings


class Diagnosis(NamedTuple):
    cause: str  # a clause that follows "train.py failed because"
    cure: str  # one or more sentences


Explain = Callable[..., Diagnosis | None]
_known: list[tuple[str, Explain]] = []
_SCAN = "`cvops scan` lists all that the project needs."


def of_message(message: str) -> Diagnosis | None:
    for pattern, explain in _known:
        found = re.match(pattern, message, re.DOTALL)
        if found and (diagnosis := explain(*found.groups())):
            return diagnosis
    return None


def of_failed_build(name: str) -> Diagnosis:
    return _of_a_hook_turned_off(name, "build") or Diagnosis(
        f"it could not build the extension {name}, which it needs beyond what cvops supplies",
        f"That takes a C++ compiler, and for CUDA sources a toolkit that matches torch. {_SCAN}",
    )


def _known_by(*patterns: str) -> Callable[[Explain], Explain]:
    """The function is given the pattern's groups. The first diagnosis to be returned is used."""

    def add(explain: Explain) -> Explain:
        _known.extend((pattern, explain) for pattern in patterns)
        return explain

    return add


def _no_module(names: str) -> str:
    return rf"ModuleNotFoundError: No module named '({names})'$"


def _no_name(module: str, names: str) -> tuple[str, str]:
    return (
        rf"AttributeError: module '?{module}'? has no attribute '?({names})\b",
        rf"ImportError: cannot import name '({names})' from '{module}'",
    )


def _pin(requirement: str, last_python: tuple[int, int]) -> str:
    """`last_python` is the newest for which that release has wheels."""
    command = f'`pip install "{requirement}"`'
    if sys.version_info[:2] <= last_python:
        return f"Run {command}."
    return f"Use Python {last_python[0]}.{last_python[1]}, and run {command} there."


# ---- CUDA and checkpoints


@_known_by(
    r"AssertionError: Torch not compiled with CUDA enabled",
    r"RuntimeError: (?:Found no NVIDIA driver|No CUDA GPUs are available)",
    r"RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available",
    r"RuntimeError: Cannot [\w ]+ without ATen_cuda library",
    r"RuntimeError: Tried to instantiate dummy base class (?:Stream|Event)\b",
    r"TypeError: type torch\.cuda\.\w+ not available",
    r"AttributeError: module 'torch\._C' has no attribute '_cuda_setDevice'",
    r"(?:Value|Runtime)Error: ProcessGroupNCCL is only supported with GPUs",
    r"(?:Accelerator|Runtime)Error: CUDA error: (?:CUDA driver version is insuff|no CUDA-capable)",
    # On Windows, a torch with CUDA lacks NCCL too.
    *([] if sys.platform == "win32" else [r"RuntimeError: Distributed package doesn't have NCCL"]),
)
def _no_gpu() -> Diagnosis:
    cause = "it asks for CUDA, and this torch can use no NVIDIA GPU"
    if device := os.environ.get(settings.DEVICE):
        return Diagnosis(
            cause, f"`--device {device}` does not cover the call in the traceback, so edit that."
        )
    return Diagnosis(cause, "To run it without one, use `cvops run --device cpu`.")


# A damaged file also fails to load, but not on a global or a class that is not allowed.
@_known_by(
    r"UnpicklingError: Weights only load failed.*?Unsupported global: GLOBAL ([\w.]+)",
    r"UnpicklingError: Weights only load failed.*?but got <class '([\w.]+)'>",
)
def _weights_only(name: str) -> Diagnosis:
    return Diagnosis(
        f"a checkpoint holds {name}, which torch.load refuses under `weights_only`",
        "Loading such a file can run any code. If you trust it, set the environment variable "
        "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, or if the call says `weights_only=True`, edit that.",
    )


# ---- Names that other packages have removed


@_known_by(_no_module("pkg_resources"))
def _pkg_resources(_: str) -> Diagnosis:
    return Diagnosis(
        "it imports pkg_resources, which only an older setuptools has",
        'Run `pip install "setuptools<81"`.',
    )


# transformers 4.46 has each of these.
_GONE_FROM_TRANSFORMERS = {
    "": "AdamW AutoModelForVision2Seq AutoModelWithLMHead BeamSearchScorer CLIPFeatureExtractor "
    "DetrFeatureExtractor HybridCache SinkCache TFPreTrainedModel TRANSFORMERS_CACHE "
    "ViTFeatureExtractor is_torch_tpu_available",
    ".modeling_utils": "Conv1D SequenceSummary apply_chunking_to_forward no_init_weights "
    "find_pruneable_heads_and_indices prune_conv1d_layer prune_layer prune_linear_layer",
    ".pytorch_utils": "find_pruneable_heads_and_indices isin_mps_friendly prune_conv1d_layer "
    "prune_layer",
    ".utils": "FLAX_WEIGHTS_NAME TRANSFORMERS_CACHE is_flax_available is_offline_mode "
    "is_safetensors_available is_tf_available is_torch_fx_available",
    ".utils.backbone_utils": "get_aligned_output_features_output_indices",
}


@_known_by(
    *(
        pattern
        for module, names in _GONE_FROM_TRANSFORMERS.items()
        for pattern in _no_name(f"transformers{module}", names.replace(" ", "|"))
    ),
    _no_module(r"transformers\.onnx"),
    r"AttributeError: '\w+' object has no attribute "
    r"'(get_head_mask|get_extended_attention_mask|invert_attention_mask)'",
    r"AttributeError: \w+Tokenizer\w* has no attribute (batch_encode_plus|encode_plus)\b",
)
def _transformers(name: str) -> Diagnosis | None:
    version = getattr(sys.modules.get("transformers"), "__version__", "")
    if not version.startswith("5."):
        return None
    return Diagnosis(
        f"it uses {name}, which transformers {version} no longer has",
        _pin("transformers==4.46.3", (3, 13)),
    )


@_known_by(*_no_name("numpy", "bool|complex|float|int|object|str"))
def _numpy_1_24(name: str) -> Diagnosis:
    return Diagnosis(
        f"it uses np.{name}, which NumPy 1.24 removed",
        f"{_pin('numpy<1.24', (3, 11))} Or write `{name}` in its place.",
    )


@_known_by(*_no_name("numpy", "long"))
def _numpy_long(name: str) -> Diagnosis:
    return Diagnosis(
        f"it uses np.{name}, which NumPy 1.24 to 1.26 lack", 'Run `pip install "numpy>=2"`.'
    )


_GONE_FROM_NUMPY_2 = (
    "Inf|Infinity|NINF|NaN|PINF|alltrue|asfarray|cumproduct|float_|in1d|infty|mat|product|round_|"
    "sometrue|string_|trapz|unicode_|VisibleDeprecationWarning"
)


@_known_by(
    r"AttributeError: `([\w.]+)` was removed (?:from the ndarray class )?in (?:the )?NumPy 2\.",
    *_no_name("numpy", _GONE_FROM_NUMPY_2),
    r"AttributeError: 'numpy\.ndarray' object has no attribute '(itemset|ptp|tostring)'",
    _no_module(r"numpy\.lib\.(?:arraypad|arraysetops|function_base|type_check)"),
)
def _numpy_2(name: str) -> Diagnosis:
    return Diagnosis(f"it uses {name}, which NumPy 2 has removed", _pin("numpy<2", (3, 12)))


@_known_by(r"ValueError: numpy\.dtype size changed.*Expected 96 from C header, got 88")
def _built_for_numpy_1() -> Diagnosis:
    return Diagnosis(
        "the last package in the traceback was compiled for NumPy 1",
        f"{_pin('numpy<2', (3, 12))} Or upgrade that package.",
    )


@_known_by(
    *_no_name(r"PIL\.Image", "ANTIALIAS|CUBIC|LINEAR"),
    r"AttributeError: '(?:FreeTypeFont|ImageFont)' object has no attribute '(getsize)'",
    r"AttributeError: 'ImageDraw' object has no attribute '(textsize)'",
)
def _pillow(name: str) -> Diagnosis:
    return Diagnosis(f"it uses {name}, which Pillow 10 removed", _pin("pillow<10", (3, 11)))


@_known_by(_no_module(r"torchvision\.transforms\.functional_tensor"))
def _functional_tensor(name: str) -> Diagnosis:
    return Diagnosis(
        f"it imports {name}, which torchvision 0.17 renamed",
        "No torchvision that goes with cvops has it. Edit that import to `_functional_tensor`.",
    )


@_known_by(r"TypeError: make_grid\(\) got an unexpected keyword argument 'range'")
def _value_range() -> Diagnosis:
    return Diagnosis(
        "it passes `range` to save_image or make_grid, which torchvision has renamed",
        "No torchvision that goes with cvops takes it. Edit that argument to `value_range`.",
    )


@_known_by(_no_module(r"torch\._six"))
def _six(name: str) -> Diagnosis:
    return Diagnosis(
        f"it imports {name}, which torch 2 removed",
        "No torch that goes with cvops has it. Edit the file to use `str` for string_classes, "
        "`math.inf` for inf, `collections.abc` for container_abcs and True for PY3.",
    )


# ---- Compiled extensions


@_known_by(r"MissingKernel: cvops has no kernel behind ([^;]+);")
def _missing_kernel(function: str) -> Diagnosis:
    return Diagnosis(
        f"cvops has no kernel behind {function}",
        "Build the project's extension. cvops then replaces only the functions that it has.",
    )


@_known_by(r"(?:Import|OS)Error: .*?([\w.-]+\.so): undefined symbol: _ZNK?(?:2at|3c10|5torch)")
def _built_for_another_torch(file: str) -> Diagnosis:
    return Diagnosis(
        f"{file} was compiled for another build of torch, and cvops does not supply it",
        "Build or install that extension again, for this torch.",
    )


@_known_by(_no_module(r"[\w.]+"))
def _missing_module(module: str) -> Diagnosis | None:
    return _of_a_missing_extension(module) or _of_a_missing_package(module)


@_known_by(r"ImportError: cannot import name '(\w+)' from (?:partially \w+ module )?'([\w.]+)'")
def _missing_submodule(name: str, package: str) -> Diagnosis | None:
    return _of_a_missing_extension(f"{package}.{name}")


def _of_a_missing_extension(module: str) -> Diagnosis | None:
    if diagnosis := _of_a_hook_turned_off(module, "extension", "package"):
        return diagnosis
    if "." in module and compiled_package(module) and not has_usual_name(module):
        return None  # The package is installed, and only this version lacks that name.
    if not (origin := describe_missing(module, _repository())):
        return None
    return Diagnosis(
        f"it imports {module}, which is compiled code that cvops does not supply",
        f"You need the real one, and {origin}. {_SCAN}",
    )


def _of_a_hook_turned_off(name: str, *kinds: Kind) -> Diagnosis | None:
    for adapter in map(adapters().get, settings.read_list("without")):
        rules = adapter.rules_for(name, *kinds) if adapter else []
        if adapter and any(not rule.if_importer_uses for rule in rules):
            return Diagnosis(
                f"it needs {name}, and the hook that supplies it is turned off",
                f"Leave out `--without {adapter.name}`.",
            )
    return None


def _of_a_missing_package(package: str) -> Diagnosis | None:
    """An extension's package is often installed by the build step that the user has skipped."""
    rules = (rule for adapter in adapters().values() for rule in adapter.rules)
    if not any(x.kind == "extension" and x.pattern.startswith(f"{package}.") for x in rules):
        return None
    cause = f"it imports {package}, of which cvops supplies only the compiled part"
    if package == "mmcv":
        return Diagnosis(cause, "Run `pip install mmcv-lite`, in the version that it asks of mmcv.")
    if "." in package:  # The package is there, so it is another version, or another project.
        return None
    return Diagnosis(cause, f"Put the folder that contains {package}/ on PYTHONPATH.")


def _repository() -> Path | None:
    """Returns the project that the program runs in. Searching just any folder could take hours."""
    here = Path.cwd()
    clones = [x for x in (here, *here.parents) if (x / ".git").exists()]
    root = next(iter(clones), here if any(here.glob("README*")) else None)
    return None if root in (Path.home(), Path(here.anchor)) else root
