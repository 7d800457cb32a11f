"""The stand-in for SAM 2's extension."""

import torch
from support import every_real_backend


@every_real_backend
def test_a_small_hole_is_found(project, tensor):
    project.write("sam2.utils", "")
    extension = project.run("from sam2 import _C")._C
    background = tensor([[[[1, 0, 0, 0], [0, 1, 0, 1]]]], torch.uint8)
    labels, areas = extension.get_connected_componnets(background)
    assert labels.dtype == areas.dtype == torch.int32
    assert areas.tolist() == [[[[2, 0, 0, 0], [0, 2, 0, 1]]]]
    assert ((labels > 0) & (areas <= 1)).nonzero().tolist() == [[0, 0, 1, 3]]
