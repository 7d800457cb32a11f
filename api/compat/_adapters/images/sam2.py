"""The extension with which SAM 2 fills small holes in its masks."""

from typing import Any

from cvops.compat import Adapter


def _components(mask: Any) -> list[Any]:
    import cvops

    return list(cvops.connected_components(mask, connectivity=8))


adapter = Adapter("sam2", "The extension `sam2._C`.")
# The function's name is misspelt in the original.
adapter.extension("*.sam2._C", contents={"get_connected_componnets": _components})
