"""Compares Triton kernels with the Python backend in Triton's interpreter, and records launches.

Triton chooses between compiling and interpreting when it is imported, so this is a program:

    TRITON_INTERPRET=1 python tests/triton_backend/interpret.py [--launches FILE] [--all] [OP ...]
"""

import argparse
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from cvops.registry import backends
from cvops.testing import check_parity, op_records

# The interpreter takes milliseconds for each program, so a default run has only small samples.
MOST_ELEMENTS = 3000
MOST_SAMPLES = 2
# These have few elements, but start hundreds of programs.
TOO_SLOW = "single bins", "many small clouds"
# A kernel that none of those reaches needs a sample of its own, which is named here by op.
ALSO = {}


def size_of(sample):
    return sum(arg.numel() for arg in sample.args if isinstance(arg, torch.Tensor))


def samples_of(record, everything):
    every = record.samples()
    if not everything:
        small = [each for each in every if size_of(each) <= MOST_ELEMENTS]
        named = [each for each in every if each.name in ALSO.get(record.op, ())]
        chosen = small[:: len(small) // MOST_SAMPLES + 1]
        every = [each for each in chosen if each.name not in TOO_SLOW] + named
    return [record.smooth()[0], *every, *record.empty()]


def record_launches():
    """Returns a list that gets each launch, with a dtype in place of each tensor."""
    launches, run = [], InterpretedFunction.run

    def outline(arg):
        return arg.dtype if isinstance(arg, torch.Tensor) else arg

    def recorded(self, *args, grid, warmup, **named):
        outlines = list(map(outline, args)), {name: outline(x) for name, x in named.items()}
        launches.append((self.fn.__module__, self.fn.__name__, *outlines))
        return run(self, *args, grid=grid, warmup=warmup, **named)

    InterpretedFunction.run = recorded
    return launches


def quicken_the_interpreter():
    """Leaves out two steps that take most of its time, and that change no result."""
    # It would compute each integer twice, for an assertion that is off.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    call = InterpretedFunction.__call__

    def without_patching_again(self, *args, **named):
        is_ours = self.fn.__module__.startswith("cvops")
        return self.rewrite()(*args, **named) if is_ours else call(self, *args, **named)

    InterpretedFunction.__call__ = without_patching_again


def mend_loop_bounds():
    """Triton 3.6 calls `int` on an array of one element, which NumPy 2.4 no longer allows."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--all", action="store_true", help="run every sample, which takes minutes")
    parser.add_argument("--launches", type=Path, help="where to store the launches")
    options = parser.parse_args()
    np.seterr(all="ignore")  # Samples have non-finite coordinates on purpose.
    quicken_the_interpreter()
    mend_loop_bounds()
    launches, records, kernels = record_launches(), op_records(), backends()["triton"].kernels
    for op in options.ops or kernels:
        record, refuse = records[op], kernels[op].refuse
        cases = [(each, torch.float32) for each in samples_of(record, options.all)]
        for sample, dtype in [*cases, (record.smooth()[0], torch.float16)]:
            args = record.arguments(sample, "cpu", dtype)
            refusal = refuse and refuse(*args)
            print(op, "|", sample.name, "|", dtype, "|", refusal or "runs", flush=True)
            if not refusal:
                check_parity(record, args, "triton")
    if options.launches:
        options.launches.write_bytes(pickle.dumps(launches))


if __name__ == "__main__":
    main()
