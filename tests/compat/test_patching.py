from typing import NamedTuple

import torch

from cvops.compat._patching import replace_forward


class Step(NamedTuple):
    size: float


def test_a_replaced_forward_runs_eagerly_and_leaves_scripts_and_refusals_to_the_original():
    class Layer(torch.nn.Module):
        def forward(self, x: torch.Tensor, step: Step):
            return x + step.size

    def ours(self, x, step):
        if step.size < 0:
            raise ValueError(step)
        return x * step.size

    replace_forward(Layer, "self x step", ours)
    x = torch.tensor(3.0)
    assert Layer()(x, Step(2.0)) == 6
    assert Layer()(x, Step(-2.0)) == 1
    assert torch.jit.script(Layer())(x, Step(2.0)) == 5
