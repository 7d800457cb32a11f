"""The package `MinkowskiEngine`, as of its release 0.5.4."""

from functools import partial

from cvops.compat import Adapter

_NAMES = f"{__name__}.names"
# The package puts its own folder on `sys.path`, so programs import these by either of two names.
_MODULES = [
    f"Minkowski{name}"
    for name in """
    Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Interpolation
    KernelGenerator Network Nonlinearity Normalization Ops Pooling Pruning SparseTensor Tensor
    TensorField Union
    """.split()  # noqa: SIM905
]

adapter = Adapter("minkowski", "`MinkowskiEngine`, if it is not installed.", replaceable=True)
adapter.package("MinkowskiEngine", contents=f"{_NAMES}:TOP_LEVEL")

_part = partial(adapter.package, part_of="MinkowskiEngine")
for _prefix in "", "MinkowskiEngine.":
    _part(*(_prefix + name for name in _MODULES), contents=f"{_NAMES}:EVERYTHING")
    _part(f"{_prefix}MinkowskiFunctional", contents=f"{_NAMES}:FUNCTIONAL")
_part(
    *(f"MinkowskiEngine.utils{x}" for x in ("", ".collation", ".init", ".quantization")),
    contents=f"{_NAMES}:UTILS",
)
_part("MinkowskiEngine.modules", "MinkowskiEngineBackend", contents={})
_part(
    *(f"MinkowskiEngine.modules.{x}" for x in ("resnet_block", "senet_block")),
    contents=f"{_NAMES}:BLOCKS",
)
_part("MinkowskiEngineBackend._C", contents=f"{_NAMES}:BACKEND")
