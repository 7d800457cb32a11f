"""mmdetection's own configurations, unmodified, on mmcv-lite and cvops."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import RECORDS, ROOT, every_real_device, runs_on, slow

from cvops.compat import mmcv as hook
from cvops.testing import assert_matches, record_kernels, requires_device

pytestmark = pytest.mark.skipif(not find_spec("mmdet"), reason='needs the "mmdet" extra')

PYTHON_ONLY = {op for op, record in RECORDS.items() if not runs_on(record, "cpu")}
TWO_STAGE = {"pyramid_roi_align", "nms"}
# The configuration, and the ops that it must reach on the CPU.
QUICK = {
    "dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco": {*TWO_STAGE, "deform_conv"},
}
SLOW = {
    "dino/dino-4scale_r50_8xb2-12e_coco": {"fused_ms_deform_attn"},
    "dyhead/atss_r50_fpn_dyhead_1x_coco": {"deform_conv", "nms"},
    "guided_anchoring/ga-retinanet_r50_fpn_1x_coco": {"deform_conv", "masked_conv2d", "nms"},
    "mask_rcnn/mask-rcnn_r50_fpn_1x_coco": TWO_STAGE,
    "dcn/mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco": {*TWO_STAGE, "deform_conv"},
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco": {"deform_roi_pool", "nms"},
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco": {"deform_roi_pool", "nms"},
    "carafe/faster-rcnn_r50_fpn-carafe_1x_coco": {*TWO_STAGE, "carafe"},
    "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco": {*TWO_STAGE, "soft_nms"},
    "retinanet/retinanet_r50_fpn_1x_coco": {"nms"},
    "rtmdet/rtmdet_tiny_8xb32-300e_coco": {"nms"},
    "deformable_detr/deformable-detr_r50_16xb2-50e_coco": {"fused_ms_deform_attn"},
    "mask2former/mask2former_r50_8xb2-lsj-50e_coco": {"fused_ms_deform_attn"},
}


def build(name, device):
    """With random weights, and no least score, so that suppression has work."""
    hook.install()
    import mmdet
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules
    from mmengine import Config
    from mmengine.model import revert_sync_batchnorm

    register_all_modules()
    config = Config.fromfile(Path(mmdet.__file__).parent / f".mim/configs/{name}.py").model
    config.backbone.init_cfg = None
    config.data_preprocessor.pop("batch_augments", None)
    for limits in config.test_cfg, config.test_cfg.get("rcnn", {}):
        if "score_thr" in limits:
            limits["score_thr"] = 1e-6
    if config.type == "RTMDet":  # untrained, its boxes have no area and would not reach suppression
        config.test_cfg.min_bbox_size = -1
    if "bbox_head" in config and "loc_filter_thr" in config.bbox_head:
        config.bbox_head.loc_filter_thr = 1e-6
    if "roi_head" in config:
        config.train_cfg.rcnn.sampler.num, config.test_cfg.rpn.max_per_img = 32, 50
        config.test_cfg.rcnn.max_per_img = 5
    model = revert_sync_batchnorm(MODELS.build(config))
    model.init_weights()
    return model.to(device)


def batch(model, training):
    from mmdet.testing import demo_mm_inputs

    counts = [2, 3] if training else [2]  # guided anchoring predicts one image at a time
    with_mask = getattr(model, "with_mask", False) or hasattr(model, "panoptic_head")
    shapes = [[3, 256, 256]] * len(counts)
    data = demo_mm_inputs(len(counts), shapes, num_items=counts, num_classes=3, with_mask=with_mask)
    return model.data_preprocessor(data, training)


def train_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    before = [x.detach().clone() for x in model.parameters()]
    loss, _ = model.parse_losses(model(**batch(model, True), mode="loss"))
    loss.backward()
    optimizer.step()
    assert loss.isfinite()
    assert all(x.grad is None or x.grad.isfinite().all() for x in model.parameters())
    assert not all(map(torch.equal, before, model.parameters()))


@every_real_device
@pytest.mark.parametrize(
    ("name", "ops"),
    [*QUICK.items(), *(pytest.param(*item, marks=slow) for item in SLOW.items())],
    ids=[name.split("/")[1] for name in QUICK | SLOW],
)
def test_a_model_trains_and_predicts(device, name, ops):
    model = build(name, device)
    with record_kernels() as calls:
        train_step(model)
        with torch.no_grad():
            predictions = model.eval()(**batch(model, False), mode="predict")
    assert all(each.pred_instances.bboxes.isfinite().all() for each in predictions)
    assert sum(len(each.pred_instances) for each in predictions) > 0
    assert {call.op for call in calls} >= ops
    assert {call.op for call in calls if call.backend == "python"} <= PYTHON_ONLY
    trained = ops - {"nms", "soft_nms", "masked_conv2d", *PYTHON_ONLY}  # those only predict
    assert {call.op for call in calls if call.phase == "backward"} >= trained


@every_real_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("factor", [None, 1.5])
def test_the_extractor_pools_a_pyramid_at_once_as_its_own_loop_does(device, dtype, factor):
    hook.install()
    from mmdet.models import SingleRoIExtractor

    extractor = SingleRoIExtractor({"type": "RoIAlign", "output_size": 3}, 4, [4, 8, 16], 14)
    maps = [torch.randn(2, 4, side, side).to(device, dtype) for side in (32, 16, 8)]
    low = torch.randint(40, (200, 2))
    sides = 7 * torch.randint(-1, 12, (200, 2))  # many are on a threshold
    rois = torch.cat([torch.randint(2, (200, 1)), low, low + sides], 1).float().to(device)
    with record_kernels() as calls:
        pooled = extractor(maps, rois, factor)
        extractor.roi_layers[0].register_forward_hook(lambda *_: None)
        assert_matches(pooled, extractor(maps, rois, factor))
    assert [call.op for call in calls] == ["pyramid_roi_align", *["roi_align"] * 3]


@requires_device("cuda")
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco", "pyramid_roi_align"),
        # mmdetection calls this loss's kernel only on CUDA.
        ("retinanet/retinanet_r50_fpn_1x_coco", "sigmoid_focal_loss"),
        ("dino/dino-4scale_r50_8xb2-12e_coco", "fused_ms_deform_attn"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_step_under_autocast(name, op, dtype):
    model = build(name, "cuda")
    model.forward = torch.autocast("cuda", dtype)(model.forward)
    with record_kernels() as calls:
        train_step(model)
    assert (op, "cuda", "backward") in calls
    assert {call.backend for call in calls} == {"cuda"}


@slow
def test_the_example_learns_validates_and_resumes(run_python, tmp_path):
    command = ["-m", "cvops", "run", ROOT / "examples/mask_rcnn.py", tmp_path]
    first = run_python([*command, "--epochs", "2"]).stdout
    second = run_python([*command, "--epochs", "3", "--resume"]).stdout
    losses = [float(x) for x in re.findall(r"Epoch\(train\).* loss: ([\d.]+)", first + second)]
    assert len(losses) == 6
    assert losses[-1] < 0.7 * losses[0]
    assert "resumed epoch: 2" in second
    assert float(re.findall(r"coco/segm_mAP_50: ([\d.]+)", second)[-1]) > 0
