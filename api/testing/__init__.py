"""For testing ops and backends, here and downstream. Only the pytest helpers need pytest."""

from cvops.testing.compare import assert_matches, check_parity, results_of, tolerance
from cvops.testing.devices import (
    DEVICE_TYPES,
    backend_params,
    device_params,
    requires_device,
    why_unavailable,
)
from cvops.testing.record import Beyond, Invalid, LayerRecord, OpRecord, Sample, op_records
from cvops.testing.spy import KernelCall, record_kernels

__all__ = [
    "DEVICE_TYPES",
    "Beyond",
    "Invalid",
    "KernelCall",
    "LayerRecord",
    "OpRecord",
    "Sample",
    "assert_matches",
    "backend_params",
    "check_parity",
    "device_params",
    "op_records",
    "record_kernels",
    "requires_device",
    "results_of",
    "tolerance",
    "why_unavailable",
]
