"""One adapter for each foreign interface. They translate arguments, and compute nothing.

In each, `__all__` lists the functions that the extension exports, `complete(module)` adds anything
else that it has, and `_patch(module)` changes the project's Python wrapper, usually so that it
accepts CPU tensors. Arguments such as `im2col_step` and scratch tensors are ignored.
"""
