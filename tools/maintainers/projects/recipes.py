"""Each project's own command, with the smallest settings that its options allow.

A recipe is given the clone and an empty working folder. It writes its data into that folder, where
the project's configuration looks for it, and returns what to run there. That is one run, or a
list of them if the project has several models to try.
"""

from __future__ import annotations

import json
import shlex
import shutil
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import torch

from cvops.tools.maintainers.projects import datasets

Command = Sequence[str | Path]


@dataclass
class Run:
    """What to run, and how to tell that it worked.

    Attributes:
        commands: the words that follow `cvops run`. The last is the project's entry point, and
            any before it prepare its input.
        ops: those that the last command must run on the device's native backend.
        last_words: a regular expression for what it prints once it has done all of its work.
        model: which of the project's models this is, if the recipe has several.
        subfolder: where the commands start, within the working folder.
    """

    commands: list[Command]
    ops: list[str]
    last_words: str
    python_path: list[Path] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    model: str = ""
    subfolder: str = ""


def _torchrun() -> list[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def deformable_detr(clone: Path, folder: Path) -> Run:
    import torchvision

    # The project scales each image to 800 x 1,333 at the most, so a thin one costs least.
    datasets.coco(folder / "data/coco", height=48, width=480)
    # It has no option against downloading its backbone, so random weights go into torch's cache.
    cache = folder / "torch/hub/checkpoints"
    cache.mkdir(parents=True)
    weights = torchvision.models.resnet50(zero_init_residual=True).state_dict()
    torch.save(weights, cache / Path(torchvision.models.ResNet50_Weights.IMAGENET1K_V1.url).name)
    options = "--epochs 1 --batch_size 1 --enc_layers 1 --dec_layers 1 --lr_backbone 0"
    return Run(
        [[clone / "main.py", *shlex.split(options), "--num_workers=1"]],
        ops=["ms_deform_attn"],
        last_words=r"Average Precision[\s\S]*Training time",
        environment={"TORCH_HOME": str(folder / "torch")},
    )


_DETECTRON2_OPTIONS = """
    MODEL.WEIGHTS '' MODEL.RESNETS.NORM GN DATALOADER.NUM_WORKERS 1 SOLVER.IMS_PER_BATCH 1
    SOLVER.MAX_ITER 2 INPUT.MIN_SIZE_TEST 96
"""


def detectron2(clone: Path, folder: Path) -> Run:
    datasets.coco(folder / "datasets/coco")
    config = clone / "configs/Misc/mask_rcnn_R_50_FPN_1x_dconv_c3-c5.yaml"
    options = f"""{_DETECTRON2_OPTIONS} INPUT.MIN_SIZE_TRAIN (96,)
        MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE 16 MODEL.RPN.POST_NMS_TOPK_TEST 16
        MODEL.ROI_HEADS.SCORE_THRESH_TEST 0.0 TEST.DETECTIONS_PER_IMAGE 8
    """
    return Run(
        [[clone / "tools/train_net.py", "--config-file", config, *shlex.split(options)]],
        ops=["deform_conv", "nms", "pyramid_roi_align"],
        last_words="copypaste: Task: segm",
        python_path=[clone],
    )


def mask2former(clone: Path, folder: Path) -> Run:
    """It needs detectron2, which is installed or is a clone beside this one."""
    datasets.coco(folder / "datasets/coco")
    config = clone / "configs/coco/instance-segmentation/maskformer2_R50_bs16_50ep.yaml"
    options = f"""{_DETECTRON2_OPTIONS} INPUT.IMAGE_SIZE 128 INPUT.MIN_SCALE 1.0
        MODEL.SEM_SEG_HEAD.TRANSFORMER_ENC_LAYERS 1 MODEL.MASK_FORMER.DEC_LAYERS 2
        MODEL.MASK_FORMER.TRAIN_NUM_POINTS 256
    """
    return Run(
        [[clone / "train_net.py", "--config-file", config, *shlex.split(options)]],
        ops=["ms_deform_attn"],
        last_words="copypaste: Task: segm",
        python_path=[clone.parent / "detectron2"],
    )


_PICKLE_A_GENERATOR = """
import pickle
from training import networks_stylegan2, networks_stylegan3

sizes = dict(img_resolution=64, img_channels=3, channel_base=1024, channel_max=32)
G = networks_stylegan3.Generator(z_dim=32, c_dim=0, w_dim=32, **sizes).requires_grad_(False)
D = networks_stylegan2.Discriminator(c_dim=0, **sizes)
with open("network.pkl", "wb") as file:
    pickle.dump(dict(G=G, D=D, G_ema=G.eval()), file)
"""


def stylegan3(clone: Path, folder: Path) -> Run:
    datasets.write_text(folder / "make_network.py", _PICKLE_A_GENERATOR)
    options = "--network=network.pkl --seeds=1,2 --outdir=images"
    return Run(
        [["make_network.py"], [clone / "gen_images.py", *shlex.split(options)]],
        ops=["bias_act", "filtered_lrelu"],
        last_words="Generating image for seed 2",
        python_path=[clone],
    )


def basicsr(clone: Path, folder: Path) -> Run:
    datasets.reds(folder / "datasets/REDS")
    config = clone / "options/train/EDVR/train_EDVR_M_x4_SR_REDS.yml"
    options = """
        num_gpu=1 path:pretrain_network_g=~ path:experiments_root=experiments
        logger:use_tb_logger=false logger:print_freq=1 train:total_iter=3 train:tsa_iter=2
        network_g:num_extract_block=1 network_g:num_reconstruct_block=1
        datasets:train:meta_info_file=datasets/REDS/train.txt datasets:train:gt_size=64
        datasets:train:batch_size_per_gpu=1 datasets:train:num_worker_per_gpu=0
        datasets:train:prefetch_mode=cuda datasets:train:pin_memory=true
        datasets:val:meta_info_file=datasets/REDS/val.txt
    """
    script = clone / "basicsr/train.py"
    return Run(
        [
            [
                *_torchrun(),
                script,
                "-opt",
                config,
                "--launcher=pytorch",
                "--force_yml",
                *options.split(),
            ]
        ],
        ops=["deform_conv"],
        last_words=r"End of training[\s\S]*psnr: \d",
        python_path=[clone],
    )


def d_fine(clone: Path, folder: Path) -> Run:
    datasets.coco(folder / "coco", images=4)
    resize = {"type": "Resize", "size": [256, 256]}
    to_tensor = {"type": "ConvertPILImage", "dtype": "float32", "scale": True}
    to_centers = {"type": "ConvertBoxes", "fmt": "cxcywh", "normalize": True}

    def loader(split: str, transforms: list[object]) -> dict[str, object]:
        files = {
            "img_folder": f"coco/{split}",
            "ann_file": f"coco/annotations/instances_{split}.json",
        }
        dataset = files | {"transforms": {"ops": transforms}}
        return {"dataset": dataset, "total_batch_size": 2, "num_workers": 0}

    config = {
        "__include__": [str(clone / "configs/dfine/dfine_hgnetv2_n_coco.yml")],
        "epochs": 1,
        "eval_spatial_size": [256, 256],
        "HGNetv2": {"pretrained": False},
        "train_dataloader": loader("train2017", [resize, to_tensor, to_centers])
        | {"collate_fn": {"base_size": 256}},
        "val_dataloader": loader("val2017", [resize, to_tensor]),
    }
    datasets.write_text(folder / "tiny.yml", json.dumps(config))  # JSON is also YAML.
    return Run(
        [[*_torchrun(), clone / "train.py", "-c", "tiny.yml", "--use-amp", "--seed=0"]],
        ops=["ms_deform_attn"],
        last_words=r"Average Precision[\s\S]*Training time",
    )


_OPENMMLAB_OPTIONS = """
    train_cfg.max_epochs=1 train_cfg.val_interval=1 randomness.seed=0
    train_dataloader.batch_size=1 train_dataloader.num_workers=1 val_dataloader.num_workers=1
"""


def mmrotate(clone: Path, folder: Path) -> Run:
    """It needs the branch dev-1.x."""
    datasets.dota(folder / "data/split_ss_dota")
    config = clone / "configs/oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py"
    options = f"""{_OPENMMLAB_OPTIONS} model.backbone.init_cfg=None
        train_dataloader.dataset.pipeline.3.scale=(128,128)
        val_dataloader.dataset.pipeline.1.scale=(128,128)
        model.train_cfg.rcnn.sampler.num=32 model.test_cfg.rpn.max_per_img=32
        model.test_cfg.rcnn.score_thr=0.0
    """
    return Run(
        [[clone / "tools/train.py", config, "--cfg-options", *options.split()]],
        ops=["box_iou_rotated", "nms", "nms_rotated", "roi_align_rotated"],
        last_words=r"dota/mAP: \d",
        python_path=[clone],
    )


def mmdetection3d(clone: Path, folder: Path) -> Run:
    datasets.kitti(folder / "data/kitti")
    config = clone / "configs/second/second_hv_secfpn_8xb6-80e_kitti-3d-3class.py"
    options = f"""{_OPENMMLAB_OPTIONS} model.backbone.layer_nums=[1,1]
        model.test_cfg.score_thr=0.0 model.test_cfg.nms_pre=1000
    """
    folders = "--root-path=data/kitti", "--out-dir=data/kitti"
    return Run(
        [
            [clone / "tools/create_data.py", "kitti", *folders, "--extra-tag=kitti"],
            [clone / "tools/train.py", config, "--cfg-options", *options.split()],
        ],
        ops=["box_iou_rotated", "fill_voxels", "nms_rotated", "sparse_conv_on_sites"],
        last_words=r"Car_3D_AP40_moderate_strict: \d",
        python_path=[clone],
    )


_SECOND_STAGE = """
    MODEL.ROI_HEAD.TARGET_CONFIG.ROI_PER_IMAGE 16 MODEL.ROI_HEAD.NMS_CONFIG.TEST.NMS_POST_MAXSIZE 16
"""


def openpcdet(clone: Path, folder: Path) -> list[Run]:
    # It reads and writes in the folder that holds its package, so it runs from a copy.
    for part in "pcdet", "tools":
        shutil.copytree(clone / part, folder / part)
    datasets.kitti(folder / "data/kitti", scans=2)
    preparation = """
        -m pcdet.datasets.kitti.kitti_dataset create_kitti_infos
        tools/cfgs/dataset_configs/kitti_dataset.yaml
    """
    # The preparation runs on the CPU whatever the device, so no op is required of it.
    runs = [Run([preparation.split()], ops=[], last_words="Data preparation Done")]
    sparse_ops = ["sparse_conv_on_sites", "gather_rows"]
    models = {
        "pointpillar": ("", []),
        "second": ("", sparse_ops),
        "pv_rcnn": (
            f"{_SECOND_STAGE} MODEL.PFE.NUM_KEYPOINTS 256",
            [*sparse_ops, "ball_query", "furthest_point_sample", "points_in_boxes"],
        ),
        "voxel_rcnn_car": (_SECOND_STAGE, [*sparse_ops, "voxel_query"]),
    }
    for model, (options, ops) in models.items():
        command = f"""
            train.py --cfg_file cfgs/kitti_models/{model}.yaml --epochs 3 --batch_size 2
            --workers 1 --fix_random_seed --wo_gpu_stat
            --set DATA_CONFIG.POINT_CLOUD_RANGE [0,-12.8,-3,25.6,12.8,1]
            MODEL.POST_PROCESSING.SCORE_THRESH 0.0 {options}
        """
        run = Run(
            [command.split()],
            ops=["box_iou_rotated", "nms_rotated", *ops],
            last_words=r"Loss: \d[\s\S]*Car AP_R40[\s\S]*End evaluation",
            # It evaluates the checkpoint that it has just written, which holds numpy's scalars.
            environment={"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"},
            model=model,
            subfolder="tools",
        )
        runs.append(run)
    return runs


def pointcept(clone: Path, folder: Path) -> list[Run]:
    datasets.scannet(folder / "data/scannet")
    models = {
        "pt-v3m1": (
            "enable_flash=False enc_depths=(1,1,1,1,1) dec_depths=(1,1,1,1)",
            ["sparse_conv_on_sites", "reduce_groups"],
        ),
        "pt-v2m2": ("enc_depths=(1,1,1,1)", ["ragged_knn", "reduce_groups"]),
        "spunet-v1m1": ("layers=(1,1,1,1,1,1,1,1)", ["sparse_conv_on_sites"]),
    }
    runs = []
    for model, (backbone, ops) in models.items():
        config = clone / f"configs/scannet/semseg-{model}-0-base.py"
        options = f"""
            save_path=exp/{model} enable_wandb=False seed=0 epoch=1 eval_epoch=1 batch_size=2
            num_worker=1 data.test.test_cfg.aug_transform=[[]]
        """.split()
        options += [f"model.backbone.{option}" for option in backbone.split()]
        run = Run(
            [[clone / "tools/train.py", "--config-file", config, "--options", *options]],
            ops=ops,
            last_words=r"Train result: loss: \d[\s\S]*Precise Evaluation[\s\S]*End Evaluation",
            python_path=[clone],
            model=model,
        )
        runs.append(run)
    return runs


def mmdet(name: Path, folder: Path) -> Run:
    """Its package includes its tools and configurations."""
    datasets.coco(folder / "data/coco")
    root = Path(str(metadata.distribution("mmdet").locate_file("mmdet/.mim")))
    config = root / "configs/dcn/mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py"
    options = f"""{_OPENMMLAB_OPTIONS} model.backbone.init_cfg=None
        train_dataloader.dataset.pipeline.2.scale=(128,96)
        val_dataloader.dataset.pipeline.1.scale=(128,96)
        model.train_cfg.rcnn.sampler.num=16 model.test_cfg.rpn.max_per_img=16
        model.test_cfg.rcnn.score_thr=0.0 model.test_cfg.rcnn.max_per_img=8
    """
    return Run(
        [[root / "tools/train.py", config, "--cfg-options", *options.split()]],
        ops=["deform_conv", "nms", "pyramid_roi_align"],
        last_words=r"coco/segm_mAP: \d",
    )


def rfdetr(name: Path, folder: Path) -> Run:
    """It has no command for prediction. Its larger models download a backbone."""
    datasets.write_image(folder / "image.png", 240, 320)
    program = (
        "from rfdetr import RFDETRNano\n"
        "found = RFDETRNano(pretrain_weights=None).predict('image.png', threshold=0)\n"
        "print(len(found), 'detections')\n"
    )
    datasets.write_text(folder / "predict.py", program)
    return Run(
        [["predict.py"]],
        ops=["ms_deform_attn"],
        last_words="300 detections",
        environment={"RF_HOME": str(folder)},
    )


def ultralytics(name: Path, folder: Path) -> Run:
    datasets.write_image(folder / "image.png", 240, 320)
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_CONFIG_DIR": str(folder)}
    return Run(
        # A model that is named by its .yaml file has random weights.
        [shlex.split("yolo predict model=rtdetr-l.yaml source=image.png imgsz=320 save=False")],
        ops=["ms_deform_attn"],
        last_words="image 1/1",
        environment=settings,
    )


# These run from their installed packages, and need no clone.
INSTALLED = {"mmdet": mmdet, "rfdetr": rfdetr, "ultralytics": ultralytics}
RECIPES: dict[str, Callable[[Path, Path], Run | list[Run]]] = {
    "BasicSR": basicsr,
    "D-FINE": d_fine,
    "Deformable-DETR": deformable_detr,
    "detectron2": detectron2,
    "Mask2Former": mask2former,
    "mmdetection3d": mmdetection3d,
    "mmrotate": mmrotate,
    "OpenPCDet": openpcdet,
    "Pointcept": pointcept,
    "stylegan3": stylegan3,
    **INSTALLED,
}
