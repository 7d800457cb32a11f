"""The `cvops` command. Its options are public, but these modules are not."""
