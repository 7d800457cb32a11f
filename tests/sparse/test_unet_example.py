"""examples/sparse_unet.py"""

import runpy

import torch
from scenes import ops_run
from support import ROOT

from cvops.testing import assert_matches


def test_every_layer_of_the_example_is_fused_in_evaluation():
    example = runpy.run_path(str(ROOT / "examples/sparse_unet.py"))
    model, scene = example["UNet"](6).eval(), example["scanned_rooms"](2, 1.0)
    expected = model(scene).detach()
    with torch.no_grad():
        assert ops_run(lambda: model(scene)).count("sparse_conv_fused") == 55
        assert_matches(model(scene), expected, slack=1e-5)
