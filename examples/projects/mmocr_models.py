"""mmocr: PANet and PSENet predict."""

from functools import partial

import mmocr
import torch
from _compare import predict
from mmengine import MODELS, Config, init_default_scope
from mmocr.structures import TextDetDataSample

init_default_scope("mmocr")
for config in "panet/panet_resnet18_fpem-ffm_600e", "psenet/psenet_resnet50_fpnf_600e":
    path = f"{mmocr.__path__[0]}/.mim/configs/textdet/{config}_icdar2015.py"
    model = MODELS.build(Config.fromfile(path).model).eval()
    sample = TextDetDataSample(metainfo={"scale_factor": (1.0, 1.0)})
    batch = {"inputs": [torch.rand(3, 256, 256) * 255], "data_samples": [sample]}
    predict(config.partition("/")[0], partial(model.test_step, batch))
