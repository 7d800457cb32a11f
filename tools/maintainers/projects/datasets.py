"""Tiny generated data sets, in the layouts of COCO, DOTA, REDS, KITTI and ScanNet."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

# COCO numbers its 80 categories from 1 to 90. Projects check the numbers, and the names too.
_UNUSED_COCO_IDS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,"
    "backpack,umbrella,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,"
    "baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,"
    "banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,"
    "oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
)
_GROUND = -1.7  # the height of the road in a KITTI scan


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def write_image(path: Path, height: int, width: int) -> None:
    from PIL import Image  # Every project needs it, and cvops does not.

    path.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(list(path.name.encode()))
    Image.fromarray(generator.integers(0, 256, (height, width, 3), np.uint8)).save(path)


def coco(root: Path, height: int = 96, width: int = 128, images: int = 2) -> None:
    """Each image has two objects, with boxes and polygons."""
    numbers = [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS]
    categories = [{"id": n, "name": name} for n, name in zip(numbers, _COCO_NAMES.split(","))]
    for split in "train2017", "val2017":
        pictures, objects = [], []
        for image in range(1, images + 1):
            name = f"{image:012}.jpg"
            write_image(root / split / name, height, width)
            pictures.append({"id": image, "file_name": name, "height": height, "width": width})
            for category in 1, 2:
                x, y, w, h = category * width / 5, category * height / 8, width / 2, height / 2
                box = {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
                polygon = {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
                ids = {"id": 2 * image + category, "image_id": image, "category_id": category}
                objects.append(ids | box | polygon)
        contents = {"images": pictures, "annotations": objects, "categories": categories}
        write_text(
            root / f"annotations/instances_{split}.json", json.dumps({"info": {}} | contents)
        )


def dota(root: Path) -> None:
    """Two images of 128 x 128, each with two rotated objects."""
    objects = "20 40 60 10 75 30 35 60 plane 0\n70 70 115 85 107 109 62 94 ship 0\n"
    for name in "P0", "P1":
        write_image(root / f"trainval/images/{name}.png", 128, 128)
        write_text(root / f"trainval/annfiles/{name}.txt", objects)


def reds(root: Path) -> None:
    """A clip to train on, whose 100 frames the loader insists on, and a short one to validate."""
    for split, clip, frames in ("train", "001", 100), ("val", "000", 5):
        write_text(root / f"{split}.txt", f"{clip} {frames} (64,64,3)\n")
        for frame in range(frames):
            write_image(root / f"train_sharp/{clip}/{frame:08}.png", 64, 64)
            write_image(root / f"train_sharp_bicubic/{clip}/{frame:08}.png", 16, 16)


def _kitti_scan(generator: np.random.Generator, shift: float) -> tuple[np.ndarray, str]:
    """Flat ground and an object of each class, moved `shift` ahead. Returns points and labels."""
    # Each has its height, width and length, and then where it stands, ahead and to the left.
    objects = {
        "Car": (1.5, 1.6, 3.9, 12.0 + shift, 1.0),
        "Pedestrian": (1.7, 0.6, 0.8, 9.0 + shift, -2.0),
        "Cyclist": (1.7, 0.6, 1.8, 15.0 + shift, -3.0),
    }
    clouds, labels = [generator.uniform([5, -8, _GROUND - 0.1], [25, 8, _GROUND], (1500, 3))], []
    for name, (height, width, length, x, y) in objects.items():
        low = np.array([x - length / 2, y - width / 2, _GROUND])
        clouds.append(low + generator.random((200, 3)) * [length, width, height])
        in_camera = f"{height} {width} {length} {-y} {-_GROUND} {x} -1.57"
        labels.append(f"{name} 0 0 -1.57 500 150 620 290 {in_camera}\n")
    points = np.concatenate(clouds)
    scan = np.column_stack([points, generator.random(len(points))])
    return scan.astype(np.float32), "".join(labels)


def kitti(root: Path, scans: int = 1) -> None:
    """The raw layout, with this many scans in each split."""
    camera = "700 0 620 0 0 700 190 0 0 0 1 0"
    calibration = [
        *(f"P{number}: {camera}" for number in range(4)),
        "R0_rect: 1 0 0 0 1 0 0 0 1",
        "Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0",
        "Tr_imu_to_velo: 1 0 0 0 0 1 0 0 0 0 1 0",
    ]
    plane = f"# Plane\nWidth 4\nHeight 1\n0 -1 0 {-_GROUND}\n"
    generator = np.random.default_rng(0)
    for number, split in enumerate(["train", "val", "test"]):
        folder = root / ("testing" if split == "test" else "training")
        names = [f"{number * scans + scan:06}" for scan in range(scans)]
        write_text(root / f"ImageSets/{split}.txt", "".join(f"{name}\n" for name in names))
        for scan, name in enumerate(names):
            points, labels = _kitti_scan(generator, shift=5.0 * scan)
            write_text(folder / f"calib/{name}.txt", "\n".join(calibration) + "\n")
            write_text(folder / f"label_2/{name}.txt", labels)
            write_text(folder / f"planes/{name}.txt", plane)
            write_image(folder / f"image_2/{name}.png", 375, 1242)
            (folder / "velodyne").mkdir(exist_ok=True)
            points.tofile(folder / f"velodyne/{name}.bin")


def scannet(root: Path) -> None:
    """Rooms of unequal size as Pointcept stores them. Each has a wall, class 0, and a floor."""
    generator = np.random.default_rng(0)
    for split, sizes in ("train", (700, 500, 600, 400)), ("val", (600,)):
        for number, size in enumerate(sizes):
            is_floor = generator.random((size, 1)) < 0.5
            normals = np.where(is_floor, [0.0, 0, 1], [1.0, 0, 0])
            arrays = {
                "coord": generator.uniform(0, 2, (size, 3)) * (1 - 0.99 * normals),
                "color": generator.integers(0, 256, (size, 3)),
                "normal": normals,
                "segment20": is_floor[:, 0].astype(np.int16),
            }
            folder = root / f"{split}/scene{number:04}_00"
            folder.mkdir(parents=True)
            for name, array in arrays.items():
                np.save(folder / f"{name}.npy", array)
