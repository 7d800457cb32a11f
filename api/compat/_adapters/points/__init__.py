"""Adapters for the repositories of point-cloud models."""
