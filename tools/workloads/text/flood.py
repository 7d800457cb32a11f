"""PSENet's growth of 40 lines of text on an image of 736 x 736."""

from __future__ import annotations

from typing import Any

import torch

from cvops.ops.text._flood import flood_labels
from cvops.tools.workloads import Workload


def _lines() -> tuple[Any, ...]:
    labels = torch.zeros(736, 736, dtype=torch.int32)
    labels[9::18, 100:600] = torch.arange(1, 42)[:, None]
    is_text = (torch.arange(736) % 18 > 3)[:, None].repeat(1, 736)
    return labels, (labels > 0).byte(), is_text.byte(), None, None, 0.0, True


WORKLOADS = {"text_flood": Workload(flood_labels, _lines, {}, True)}
