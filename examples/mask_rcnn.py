"""Trains a small Mask R-CNN on generated shapes with mmdetection. It knows nothing of cvops:

cvops run examples/mask_rcnn.py FOLDER [--epochs 6] [--resume]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import cv2
import mmdet
import numpy as np
from mmengine import Config
from mmengine.runner import Runner

SIDE, WIDTH = 96, 32  # of an image, and of the heads in channels
CORNERS = {"triangle": 3, "square": 4}


def write_dataset(folder: Path, name: str, count: int, seed: int) -> None:
    """Two bright polygons an image, in COCO's format."""
    random, images = np.random.default_rng(seed), []
    objects: list[dict[str, Any]] = []
    for number in range(count):
        image = random.integers(0, 60, (SIDE, SIDE, 3), dtype=np.uint8)
        for left in 0, SIDE // 2:
            category = int(random.integers(len(CORNERS)))
            corners, radius = list(CORNERS.values())[category], random.uniform(14, 22)
            angles = (np.arange(corners) + 0.5) * 2 * np.pi / corners
            centre = left + SIDE / 4, random.uniform(radius, SIDE - radius)
            polygon = (centre + radius * np.stack([np.sin(angles), np.cos(angles)], 1)).astype(
                np.int32
            )
            cv2.fillPoly(image, [polygon], random.integers(120, 256, 3).tolist())
            outline = {
                "bbox": cv2.boundingRect(polygon),
                "segmentation": [polygon.flatten().tolist()],
            }
            identity = {"id": len(objects) + 1, "image_id": number, "category_id": category + 1}
            objects.append({**identity, **outline, "area": cv2.contourArea(polygon), "iscrowd": 0})
        images.append(
            {"id": number, "file_name": f"{name}{number}.png", "width": SIDE, "height": SIDE}
        )
        cv2.imwrite(str(folder / f"{name}{number}.png"), image)
    categories = [{"id": i + 1, "name": shape} for i, shape in enumerate(CORNERS)]
    coco = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    (folder / f"{name}.json").write_text(json.dumps(coco))


def small_model() -> Any:
    """mmdetection's own configuration, narrowed, and with a deformable convolution."""
    path = Path(mmdet.__file__).parent / ".mim/configs/_base_/models/mask-rcnn_r50_fpn.py"
    model = Config.fromfile(path).model
    model.backbone.update(base_channels=4, frozen_stages=-1, norm_eval=False, init_cfg=None)
    model.backbone.update(dcn={"type": "DCNv2"}, stage_with_dcn=(False, True, False, False))
    model.neck.update(in_channels=[16, 32, 64, 128], out_channels=WIDTH)
    model.rpn_head.update(in_channels=WIDTH, feat_channels=WIDTH)
    head = model.roi_head
    head.bbox_roi_extractor.out_channels = head.mask_roi_extractor.out_channels = WIDTH
    head.bbox_head.update(in_channels=WIDTH, fc_out_channels=128, num_classes=len(CORNERS))
    head.mask_head.update(
        in_channels=WIDTH, conv_out_channels=WIDTH, num_convs=2, num_classes=len(CORNERS)
    )
    model.train_cfg.rcnn.sampler.num = 48
    model.train_cfg.rpn_proposal.max_per_img = model.test_cfg.rpn.max_per_img = 100
    return model


def loader(folder: Path, name: str) -> dict[str, Any]:
    pipeline = [
        {"type": "LoadImageFromFile"},
        {"type": "Resize", "scale": (SIDE, SIDE)},
        {"type": "LoadAnnotations", "with_mask": True},
        {"type": "PackDetInputs"},
    ]
    dataset = {
        "type": "CocoDataset",
        "metainfo": {"classes": tuple(CORNERS)},
        "ann_file": str(folder / f"{name}.json"),
        "data_prefix": {"img": str(folder)},
        "pipeline": pipeline,
    }
    sampler = {"type": "DefaultSampler", "shuffle": name == "train"}
    return {"dataset": dataset, "sampler": sampler, "batch_size": 4, "num_workers": 1}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the data, logs and checkpoints")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--resume", action="store_true", help="from the folder's last checkpoint")
    options = parser.parse_args()
    data = options.folder.absolute() / "data"
    data.mkdir(parents=True, exist_ok=True)
    write_dataset(data, "train", 64, seed=0)
    write_dataset(data, "val", 16, seed=1)
    config = {
        "default_scope": "mmdet",
        "model": small_model(),
        "work_dir": str(options.folder),
        "train_dataloader": loader(data, "train"),
        "train_cfg": {"by_epoch": True, "max_epochs": options.epochs},
        "optim_wrapper": {"optimizer": {"type": "AdamW", "lr": 2e-3}},
        "val_dataloader": loader(data, "val"),
        "val_cfg": {},
        "val_evaluator": {
            "type": "CocoMetric",
            "ann_file": str(data / "val.json"),
            "metric": ["bbox", "segm"],
        },
        "default_hooks": {"logger": {"type": "LoggerHook", "interval": 8}},
        "randomness": {"seed": 0},
        "resume": options.resume,
    }
    Runner.from_cfg(Config(config)).train()


if __name__ == "__main__":
    main()
