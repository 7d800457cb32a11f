"""The `OpRecord` of each op, by family."""
