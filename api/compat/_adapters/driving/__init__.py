"""Adapters for the models that drive cars."""
