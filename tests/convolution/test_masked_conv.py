import pytest
import torch

from cvops import MaskedConv2d
from cvops.testing import assert_matches


def test_masked_convolution_is_convolution_where_the_mask_is_positive():
    layer, input, mask = (
        MaskedConv2d(3, 4, (3, 5), padding=(1, 2)),
        torch.randn(2, 3, 6, 7),
        torch.randn(2, 6, 7),
    )
    assert_matches(layer(input, mask), layer(input) * (mask[:, None] > 0))
    assert not layer(input * torch.nan, mask * 0).any()


@pytest.mark.parametrize("option", ["stride", "dilation", "groups"])
def test_options_that_a_mask_rules_out(option):
    with pytest.raises(ValueError, match="expected"):
        MaskedConv2d(2, 2, 1, **{option: 2})(torch.ones(1, 2, 4, 4), torch.ones(1, 4, 4))
