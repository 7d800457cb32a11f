"""What the stand-ins for `torch_scatter` and its submodules hold."""

from cvops.compat._adapters.points.torch_scatter import composite, scatter, segment
from cvops.compat._adapters.points.torch_scatter.indices import broadcast

_PUBLIC = {name: getattr(x, name) for x in (scatter, segment, composite) for name in x.__all__}
TOP_LEVEL = {**_PUBLIC, "__all__": list(_PUBLIC), "__version__": "2.1.2"}
FUNCTIONS = {**_PUBLIC, "broadcast": broadcast}
