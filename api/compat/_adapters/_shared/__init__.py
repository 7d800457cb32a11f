"""Translations that several adapters use."""
