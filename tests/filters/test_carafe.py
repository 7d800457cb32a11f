import torch
import torch.nn.functional as F
from support import every_real_device

from cvops import CARAFEPack, carafe
from cvops.testing import assert_matches


@every_real_device
def test_carafe_matches_unfolded_windows(device):
    features, masks = (
        torch.randn(2, 6, 4, 5, device=device),
        torch.randn(2, 18, 12, 15, device=device),
    )
    windows = F.interpolate(F.unfold(features, 3, padding=1).view(2, 54, 4, 5), scale_factor=3)
    expected = (windows.view(2, 2, 3, 9, 12, 15) * masks.view(2, 2, 1, 9, 12, 15)).sum(3)
    assert_matches(carafe(features, masks, 3, 2, 3), expected.flatten(1, 2))


def test_a_new_carafe_pack_averages_its_windows():
    features = torch.randn(1, 8, 6, 6)
    expected = F.interpolate(F.avg_pool2d(features, 5, 1, 2), scale_factor=2)
    torch.testing.assert_close(CARAFEPack(8, 2)(features), expected, atol=0.05, rtol=0)
