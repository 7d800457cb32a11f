"""Plain PyTorch: the definition of each op, and its kernel on every device that has no other.

These kernels run inline, so torch differentiates, transforms and compiles them. They therefore
have no backward function, and read a tensor's values on the host only where `can_read` allows.
"""

from cvops.registry import Backend

backend = Backend("python", device_types=None, priority=0)
