from __future__ import annotations

from typing import Any, NoReturn

from cvops.registry.onnx import NoOnnxForm, lowerings


def _refuse(*_: Any) -> NoReturn:
    raise NoOnnxForm("it needs sines in float64")


lowerings.update(diff_iou_rotated=_refuse)
