"""`basicsr.version`, which its build step writes and its package imports."""

__all__ = ["__gitsha__", "__version__"]

__gitsha__ = __version__ = "unknown"
