"""One module for each foreign interface. They translate arguments, and hold no mathematics.

`__all__` is what the extension exports, `complete(module)` adds to it what is no function, and
`_patch(module)` lifts a wrapper's refusal of the CPU. Steps and scratch tensors are ignored.
"""
