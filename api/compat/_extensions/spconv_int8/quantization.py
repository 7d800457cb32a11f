"""What `import spconv.pytorch.quantization` finds under the stand-in, which says why it fails."""

from cvops.compat.spconv.core import NO_INT8

raise ImportError(f"spconv.pytorch.quantization is absent, because {NO_INT8}", name=__name__)
