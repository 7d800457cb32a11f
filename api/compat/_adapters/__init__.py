"""cvops' own adapters, by family. Each is a file or a folder with a top-level `adapter`.

They translate arguments, and compute nothing. Arguments such as `im2col_step` and scratch tensors
are ignored. The fingerprints are those of versions whose code was read.
docs/adding-an-adapter.md says how to add one.
"""
