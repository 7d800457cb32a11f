"""An installed OpenMMLab package, by name: one of its models that needs mmcv's kernels."""

import importlib
import sys

import torch
from _compare import compare, unsettle
from torch import Tensor, nn

CONFIGS = {
    "mmdet": "dcn/mask_rcnn_r50_fpn_dconv_c3-c5_1x_coco.py",  # version 2, with mmcv 1
    "mmagic": "edvr/edvrm_8xb4-600k_reds.py",
    "mmocr": "textdet/dbnet/dbnet_resnet50-dcnv2_fpnc_1200e_icdar2015.py",
    "mmpose": "body_2d_keypoint/dekr/coco/dekr_hrnet-w32_8xb10-140e_coco-512x512.py",
    "mmseg": "psanet/psanet_r50-d8_4xb2-40k_cityscapes-512x1024.py",
}


def build(package: str) -> nn.Module:
    path = f"{importlib.import_module(package).__path__[0]}/.mim/configs/{CONFIGS[package]}"
    if package == "mmdet":
        from mmcv import Config
        from mmdet.models import build_detector

        return build_detector(Config.fromfile(path).model)
    from mmengine import MODELS, Config, init_default_scope

    init_default_scope(package)
    return MODELS.build(Config.fromfile(path).model)


def flat(results: Tensor | tuple[Tensor, ...]) -> Tensor:
    return results.flatten() if isinstance(results, Tensor) else torch.cat([*map(flat, results)])


def run() -> Tensor:
    if package == "mmdet":
        return flat(model.forward_dummy(images))
    return flat(
        model(images[:, None].repeat(1, 5, 1, 1, 1) if package == "mmagic" else images, None)
    )


package, images = sys.argv[1], torch.rand(2, 3, 128, 128)
model = unsettle(build(package)).eval()
compare(package, model, run, None)
