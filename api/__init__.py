"""Fast, exact computer-vision operators for PyTorch, on any device."""

import cvops.backends  # noqa: F401 (registers the built-in kernels)
from cvops.multi_scale_deform_attn import (
    MultiScaleDeformableAttention,
    MultiScaleDeformableAttnFunction,
    ms_deform_attn,
    multi_scale_deformable_attn_pytorch,
)
from cvops.registry import BackendError, BackendWarning, explain, use_backend

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BackendWarning",
    "MultiScaleDeformableAttention",
    "MultiScaleDeformableAttnFunction",
    "explain",
    "ms_deform_attn",
    "multi_scale_deformable_attn_pytorch",
    "use_backend",
]
