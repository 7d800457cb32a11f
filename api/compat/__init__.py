"""Hooks for other libraries. Importing them patches nothing, and needs none of those libraries."""
