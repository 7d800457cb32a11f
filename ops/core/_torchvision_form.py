"""Some functions have torchvision's names but mmcv's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from cvops.ops.core._arguments import Function


def points_to_torchvision(
    is_torchvision_call: Callable[..., bool],
) -> Callable[[Function], Function]:
    """A call that fails, and for whose arguments `is_its_form` holds, says where to go."""

    def decorate(function: Function) -> Function:
        name = function.__name__

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if not is_torchvision_call(*args, **kwargs):
                    raise
                error_type = (
                    type(error) if isinstance(error, (TypeError, ValueError)) else TypeError
                )
                raise error_type(
                    f"{error}\ncvops.{name} takes mmcv's arguments. For torchvision's, as here, "
                    f"call cvops.compat.torchvision.{name}"
                ) from None

        return cast(Function, wrapper)

    return decorate
