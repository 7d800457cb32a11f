"""The deformable attention of Hugging Face transformers."""

from __future__ import annotations

from types import ModuleType

from cvops.compat import Adapter

adapter = Adapter("transformers", "The deformable attention of Hugging Face transformers.")


@adapter.patch("transformers.models.*.modeling_*")
def _attention(module: ModuleType) -> None:
    from cvops.compat.transformers import _patch

    _patch(module)
