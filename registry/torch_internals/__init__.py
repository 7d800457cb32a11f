"""The private interfaces of torch that cvops calls, and what it does without them.

    lookup.py        finds each interface by name, and warns once if any is missing
    private_api.py   the quick answers, which let a call skip the dispatcher
    public_api.py    the same answers from public API alone: the "public route"
    optional.py      what has no public counterpart, and no plain call needs

The route is chosen once, at import, and for all of the answers together. So there are only two
combinations to reason about and to test.

Two names that torch documents for subclasses are used elsewhere, by the layers that convert old
checkpoints: `Module._load_from_state_dict` and `Module._version`.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from cvops.registry.torch_internals import private_api, public_api
from cvops.registry.torch_internals.lookup import missing, warn_if_any_is_missing
from cvops.registry.torch_internals.optional import (
    SYNC_BATCH_NORM_CHECK,
    assume,
    before_loading,
    children_of,
    constant_when_compiled,
    copy_stored_versions,
    default_device_context,
    embedding_bag_dots,
    is_known,
    may_have_forward_hooks,
    may_have_global_hooks,
    may_have_hooks,
    register_flop_formulas,
    script_like,
    start_lazy_device,
    stored_versions,
    untraced,
    version_of,
)
from cvops.registry.torch_internals.public_api import is_in_forward_mode

__all__ = [
    "ON_PUBLIC_ROUTE",
    "SYNC_BATCH_NORM_CHECK",
    "assume",
    "before_loading",
    "children_of",
    "constant_when_compiled",
    "copy_stored_versions",
    "default_device_context",
    "embedding_bag_dots",
    "is_in_forward_mode",
    "is_known",
    "may_have_forward_hooks",
    "may_have_global_hooks",
    "may_have_hooks",
    "missing",
    "register_flop_formulas",
    "script_like",
    "start_lazy_device",
    "stored_versions",
    "untraced",
    "version_of",
]

ON_PUBLIC_ROUTE = bool(missing) or os.environ.get("CVOPS_PUBLIC_ROUTE", "0") not in ("", "0")
warn_if_any_is_missing()

_api = private_api
if ON_PUBLIC_ROUTE and not TYPE_CHECKING:  # A type checker can follow only one module.
    _api = public_api

apply_plainly = _api.apply_plainly
are_plain = _api.are_plain
autocast_keys = _api.autocast_keys
autocast_off = _api.autocast_off
below_autograd = _api.below_autograd
can_compile_again = _api.can_compile_again
can_read = _api.can_read
current_raw_stream = _api.current_raw_stream
dispatch_modes = _api.dispatch_modes
dynamo_may_be_exporting = _api.dynamo_may_be_exporting
flop_formulas_in_use = _api.flop_formulas_in_use
has_values = _api.has_values
hidden_from_compiler = _api.hidden_from_compiler
inline_only_feature = _api.inline_only_feature
is_autocast_on = _api.is_autocast_on
is_jit_tracing = _api.is_jit_tracing
is_making_graph = _api.is_making_graph
is_observed = _api.is_observed
is_plain = _api.is_plain
is_transforming = _api.is_transforming
reshaped = _api.reshaped
transform_keys = _api.transform_keys
unviewed = _api.unviewed
