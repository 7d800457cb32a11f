"""Imports cvops as a release of torch without some private interfaces would.

torch's own code needs them, so they are put back once cvops has looked for them. Nothing here may
import cvops at the top.
"""

import gc
import os
import sys
import traceback
import warnings
from contextlib import ExitStack
from functools import reduce
from unittest import mock

import torch
import torch.utils.flop_counter  # The public route imports it, and it has its own private needs.


def hide(name, restoring):
    path, _, attribute = name.rpartition(".")
    if path == "torch.nn.Module()":
        initialise = torch.nn.Module.__init__

        def without_attribute(module):
            initialise(module)
            del vars(module)[attribute]

        restoring.enter_context(mock.patch.object(torch.nn.Module, "__init__", without_attribute))
        return
    owner = reduce(getattr, path.split(".")[1:], torch)
    if attribute in vars(owner):
        value = vars(owner)[attribute]
        try:
            delattr(owner, attribute)
        except TypeError:  # A class written in C cannot be changed, so all of it goes.
            return hide(path, restoring)
        restoring.callback(setattr, owner, attribute, value)
    if hasattr(owner, attribute):  # It is inherited, or made on demand.
        restoring.enter_context(mock.patch.object(owner, attribute, None))


def import_cvops_without(names):
    """Returns the messages of the warnings that the import gave."""
    assert "cvops" not in sys.modules
    with ExitStack() as restoring, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in names:
            hide(name, restoring)
        import cvops  # noqa: F401
    return [str(each.message) for each in caught]


def import_cvops_and_expect_one_warning(names):
    (message,) = import_cvops_without(names)
    assert set(message.split("lacks ")[1].split(", so ")[0].split(", ")) == set(names), message


def succeeds_in_a_fork(function, *args):
    """A fork saves importing torch again, which takes longer than all the rest."""
    gc.freeze()  # Otherwise the child's collector would walk, and so copy, all of torch.
    if process := os.fork():
        return os.waitpid(process, 0)[1] == 0
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
