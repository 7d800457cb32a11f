"""Pointcept's package `pointops`, whose Python gets that name only when it is built."""

from cvops.compat import Adapter

adapter = Adapter("pointops", "Pointcept's `pointops`, if it is not installed.", replaceable=True)
adapter.package("pointops", contents=f"{__name__}.functions", keeps_fallbacks=True)
# Only the Python that is replaced here imports this extension. Declaring it tells `cvops scan` that
# it need not be built.
adapter.package("pointops._C", contents={}, part_of="pointops")
