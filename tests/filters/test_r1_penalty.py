"""A small StyleGAN2 discriminator trains alike on cvops and on plain PyTorch."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from support import every_real_backend, running_on
from torch import nn

from cvops.compat import stylegan2


def plain_upfirdn2d(input, kernel, down=1, pad=(0, 0)):
    weight = kernel.flip(0, 1).expand(input.shape[1], 1, -1, -1)
    return F.conv2d(F.pad(input, pad * 2), weight, stride=down, groups=input.shape[1])


def plain_leaky_relu(input, bias):
    return F.leaky_relu(input + bias.view(-1, *[1] * (input.dim() - 2)), 0.2) * math.sqrt(2)


PLAIN = SimpleNamespace(upfirdn2d=plain_upfirdn2d, fused_leaky_relu=plain_leaky_relu)


class Discriminator(nn.Module):
    def __init__(self, ops, width=8):
        super().__init__()
        self.ops, taps = ops, torch.tensor([1.0, 3, 3, 1]) / 8
        self.register_buffer("kernel", taps.outer(taps))
        self.from_rgb = nn.Conv2d(3, width, 1)
        self.blocks = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(width, width, k, bias=k > 1) for k in (3, 3, 1))
            for _ in range(2)
        )
        self.hidden, self.score = nn.Linear(width * 16 + 1, width), nn.Linear(width, 1)

    def activated(self, layer, x, **options):
        product = F.linear if isinstance(layer, nn.Linear) else F.conv2d
        return self.ops.fused_leaky_relu(product(x, layer.weight, **options), layer.bias)

    def forward(self, images):
        x = self.activated(self.from_rgb, images)
        for first, second, skip in self.blocks:
            blurred = self.ops.upfirdn2d(
                self.activated(first, x, padding=1), self.kernel, pad=(2, 2)
            )
            halved = self.ops.upfirdn2d(x, self.kernel, down=2, pad=(1, 1))
            x = (self.activated(second, blurred, stride=2) + skip(halved)) / math.sqrt(2)
        spread = (x.var(0) + 1e-8).sqrt().mean().expand(len(x), 1)
        return self.score(self.activated(self.hidden, torch.cat([x.flatten(1), spread], 1)))


def train(ops, device):
    torch.manual_seed(0)
    model = Discriminator(ops).to(device, torch.float64)
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(12):
        real, fake = (torch.randn(4, 3, 16, 16).to(device, torch.float64) + x for x in (0.5, -0.5))
        scores = model(real.requires_grad_())
        (slopes,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        penalty = slopes.square().sum() / len(real)
        loss = F.softplus(-scores).mean() + F.softplus(model(fake)).mean() + 5 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append([loss.item(), penalty.item()])
    return torch.tensor(history, dtype=torch.float64)


@every_real_backend
def test_the_losses_agree(device, backend):
    with running_on(backend) as calls:
        history = train(stylegan2, device)
    torch.testing.assert_close(history, train(PLAIN, device), rtol=1e-8, atol=0)
    assert history[-1, 0] < history[0, 0] / 2
    if backend != "python":
        assert {c.op for c in calls if c.phase == "double_backward"} == {"bias_act", "upfirdn2d"}
