"""mmrotate: eight detectors predict, and take a training step."""

from __future__ import annotations

from functools import partial
from typing import Any

import mmrotate
import torch
from _compare import compare, predict
from mmdet.structures import DetDataSample
from mmengine import MODELS, Config, init_default_scope
from mmengine.structures import InstanceData
from mmrotate.structures import RotatedBoxes
from torch import Tensor

CONFIGS = [
    "rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py",
    "oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py",
    "rotated_rtmdet/rotated_rtmdet_tiny-3x-dota.py",
    "rotated_fcos/rotated-fcos-le90_r50_fpn_1x_dota.py",
    "s2anet/s2anet-le135_r50_fpn_1x_dota.py",
    "r3det/r3det-oc_r50_fpn_1x_dota.py",
    "redet/redet-le90_re50_refpn_1x_dota.py",
    "oriented_reppoints/oriented-reppoints-qbox_r50_fpn_1x_dota.py",
]
SIDES = 256, 256


def batch(config: str) -> dict[str, Any]:
    boxes = RotatedBoxes(torch.tensor([[90.0, 80, 70, 40, -0.4], [180, 170, 60, 30, -1.1]]))
    facts = {"img_shape": SIDES, "ori_shape": SIDES, "scale_factor": (1.0, 1.0)}
    sample = DetDataSample(metainfo=facts)
    sample.gt_instances = InstanceData(
        bboxes=boxes.convert_to("qbox") if "qbox" in config else boxes, labels=torch.tensor([0, 3])
    )
    return {"inputs": [torch.rand(3, *SIDES) * 255], "data_samples": [sample]}


def losses(model: Any, config: str) -> Tensor:
    inputs = model.data_preprocessor(batch(config), True)
    return model.parse_losses(model(**inputs, mode="loss"))[0]


init_default_scope("mmrotate")
for config in CONFIGS:
    settings = Config.fromfile(f"{mmrotate.__path__[0]}/.mim/configs/{config}").model
    # So that random weights leave boxes to suppress.
    settings.test_cfg.get("rcnn", settings.test_cfg).update(score_thr=0.0, min_bbox_size=-1)
    name, model = config.partition("/")[0], MODELS.build(settings)
    predict(name, partial(model.eval().test_step, batch(config)))
    compare(f"{name}'s losses", model.train(), partial(losses, model, config), None)
