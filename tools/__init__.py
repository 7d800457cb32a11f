"""The `cvops` command. Its flags are public; these modules are not."""
