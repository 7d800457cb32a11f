"""`cvops run` puts this folder first on PYTHONPATH."""
