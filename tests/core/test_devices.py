"""The one place where an absent device shows, with its reason."""

import pytest
import torch
from support import DEVICES

from cvops.testing import device_params


@pytest.mark.parametrize("device", device_params())
def test_the_suite_runs_on(device):
    assert device in DEVICES
    assert torch.ones(2, device=device).sum().item() == 2
