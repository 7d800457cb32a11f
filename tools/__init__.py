"""The `cvops` command. Its options are public, but these modules are not."""


class UsageError(Exception):
    """The options ask for something that this machine cannot do."""
