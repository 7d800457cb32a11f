"""Error hints for the functions that have torchvision's names but take mmcv's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

from cvops.ops.core._arguments import Function


def points_to_torchvision(
    is_torchvision_call: Callable[..., bool],
) -> Callable[[Function], Function]:
    """Returns a decorator that adds a hint to the error of a call written for torchvision.

    If the call fails and `is_torchvision_call` accepts its arguments, the error names the function
    in `cvops.compat.torchvision` that takes them.
    """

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
