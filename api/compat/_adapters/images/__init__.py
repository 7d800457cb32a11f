"""Adapters for the repositories of image and video models."""
