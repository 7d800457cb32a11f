"""mmdetection3d: six models predict on a scan, and two take a training step.

Given the path of a KITTI scan, the lidar models read that and not a generated one.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import mmdet3d
import numpy as np
import torch
from _compare import DEVICE, compare, predict
from mmdet3d.structures import DepthInstance3DBoxes, Det3DDataSample, LiDARInstance3DBoxes
from mmengine import MODELS, Config, init_default_scope
from mmengine.structures import InstanceData
from torch import Tensor

from cvops.tools.workloads.points._scenes import room, street

PILLARS = "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py"
SECOND = "second/second_hv_secfpn_8xb6-80e_kitti-3d-3class.py"
CENTER_HEAD = "second_secfpn_head-circlenms_8xb4-cyclic-20e_nus-3d"
SCANS = [np.fromfile(x, np.float32).reshape(-1, 4) for x in sys.argv[1:] if x.endswith(".bin")]
KITTI = torch.from_numpy(SCANS[0]) if SCANS else street(40_000, 4)
SCENES = {
    PILLARS: KITTI,
    SECOND: KITTI,
    "parta2/parta2_hv_secfpn_8xb2-cyclic-80e_kitti-3d-3class.py": KITTI,
    f"centerpoint/centerpoint_pillar02_{CENTER_HEAD}.py": street(40_000, 5),
    "votenet/votenet_8xb8_scannet-3d.py": torch.cat([room(40_000), torch.rand(40_000, 1)], 1),
    "pointnet2/pointnet2_ssg_2xb16-cosine-200e_scannet-seg.py": torch.cat(
        [room(20_000), torch.rand(20_000, 3)], 1
    ),
}


def build(config: str) -> Any:
    return MODELS.build(Config.fromfile(f"{mmdet3d.__path__[0]}/.mim/configs/{config}").model)


def batch(config: str) -> dict[str, Any]:
    boxes = DepthInstance3DBoxes if "scannet" in config else LiDARInstance3DBoxes
    sample = Det3DDataSample(metainfo={"box_type_3d": boxes})
    car = torch.tensor([[12.0, 1, -1.7, 3.9, 1.6, 1.56, 0.1]])
    sample.gt_instances_3d = InstanceData(bboxes_3d=boxes(car), labels_3d=torch.tensor([2]))
    return {"inputs": {"points": [SCENES[config]]}, "data_samples": [sample]}


def losses(model: Any, config: str) -> Tensor:
    inputs = model.data_preprocessor(batch(config), True)
    return model.parse_losses(model(**inputs, mode="loss"))[0]


init_default_scope("mmdet3d")
for config in SCENES:
    name, model = config.partition("/")[0], build(config).to(DEVICE)
    predict(name, partial(model.eval().test_step, batch(config)))
    if config in (PILLARS, SECOND):
        compare(f"{name}'s losses", model.train(), partial(losses, model, config), None)
