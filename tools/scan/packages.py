"""What is known of compiled packages from their names alone.

Nothing here says what cvops serves. Only the adapters say that.
"""

from __future__ import annotations

import re

# These are compiled against torch or CUDA, so installing them takes a compiler or a matching wheel.
_BUILT_FROM_SOURCE = frozenset(
    """
    MinkowskiEngine apex causal_conv1d cumm curope diff_gaussian_rasterization
    diff_surfel_rasterization dropout_layer_norm flash_attn flash_attn_interface fused_dense_lib
    inplace_abn kaolin knn_cuda lietorch mamba_ssm natten neural_renderer nvdiffrast pointops
    pointops2 pytorch3d simple_knn soft_renderer spatial_correlation_sampler spconv tinycudann
    torch_cluster torch_points_kernels torch_scatter torch_sparse torch_spline_conv torchmcubes
    torchsparse warpconvnet
    """.split()  # noqa: SIM905
)
# pip installs these without compiling anything, though they run only on a GPU.
_ON_PYPI = {
    "cupy": "cupy-cuda12x",
    "gsplat": "gsplat",
    "nerfacc": "nerfacc",
    "xformers": "xformers",
}
# Importing one of these Python modules, or anything inside it, imports the compiled module.
_WRAPPERS = {
    **dict.fromkeys(
        ("mmcv.ops", "mmdet", "mmdet3d", "mmrotate", "mmseg", "mmtrack", "mmyolo"), "mmcv._ext"
    ),
    "adet": "adet._C",
    "basicsr.archs.stylegan2_arch": "basicsr.ops.upfirdn2d.upfirdn2d_ext",
    "basicsr.ops.dcn": "basicsr.ops.dcn.deform_conv_ext",
    "basicsr.ops.fused_act": "basicsr.ops.fused_act.fused_act_ext",
    "basicsr.ops.upfirdn2d": "basicsr.ops.upfirdn2d.upfirdn2d_ext",
    "detectron2": "detectron2._C",
    "detrex": "detrex._C",
    "groundingdino": "groundingdino._C",
    "maskrcnn_benchmark": "maskrcnn_benchmark._C",
    "pointnet2_ops": "pointnet2_ops._ext",
}
_USUAL_NAME = re.compile(r"_C|_ext|\w+_ext|\w+_cuda(_\w+)?")
# These come with their binaries, so a name such as `torch._C` needs no build.
_BINARY_PACKAGES = ("torch", "torchaudio", "torchvision", "triton", "setuptools", "distutils")


def prefixes(module: str) -> list[str]:
    """Returns "a", "a.b" and "a.b.c" for "a.b.c", which are the modules that importing it runs."""
    parts = module.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def compiled_package(module: str) -> str | None:
    """Returns the well-known compiled package that the module belongs to."""
    top = module.partition(".")[0]
    return top if top in _BUILT_FROM_SOURCE or top in _ON_PYPI else None


def wrapped_extension(module: str) -> str | None:
    """Returns the compiled module that a well-known Python module imports."""
    return next((_WRAPPERS[each] for each in prefixes(module) if each in _WRAPPERS), None)


def has_usual_name(module: str) -> bool:
    """Whether it is named as extensions usually are: `_C`, `_ext`, `nms_ext` or `nms_cuda`."""
    parts = module.split(".")
    return parts[0] not in _BINARY_PACKAGES and bool(_USUAL_NAME.fullmatch(parts[-1]))


def pip_name(module: str) -> str | None:
    """Returns the name to give pip, if pip installs the module without compiling it."""
    return _ON_PYPI.get(module.partition(".")[0])
