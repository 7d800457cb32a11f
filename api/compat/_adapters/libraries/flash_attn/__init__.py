"""The part of flash-attn that vision models use, on torch's own attention.

Many libraries take another path if `flash_attn` can be imported at all, and then need more of it
than this. So the adapter is installed only on request.
"""

from functools import partial

from cvops.compat import Adapter

adapter = Adapter(
    "flash-attn", "flash-attn's packed attention and padding, on torch's attention.", optional=True
)
adapter.package("flash_attn", contents=f"{__name__}.attention")

_part = partial(adapter.package, part_of="flash_attn")
_part("flash_attn.flash_attn_interface", contents=f"{__name__}.attention")
_part("flash_attn.bert_padding", contents=f"{__name__}.padding")
_part("flash_attn.flash_attention", contents=f"{__name__}.attention:LAYERS")
