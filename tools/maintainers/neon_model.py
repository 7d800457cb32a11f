"""Compares two AArch64 builds of the CPU library, on a machine that has no Arm processor.

    python -m cvops.tools.maintainers.neon_model OLD.so NEW.so [--mca llvm-mca-22] [--only TEXT]

Each case first runs here, which records its native calls. A small C program repeats those calls
with each library under qemu, whose log gives the exact number of instructions. llvm-mca then
estimates their cycles from evenly spaced pieces of that log. It assumes that every load hits the L1
cache and that every branch is predicted, so its figures are not timings.

This needs qemu-aarch64, aarch64-linux-gnu-gcc and a recent llvm-mca, such as version 22.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import cvops
from cvops.backends import cpu

# LLVM has no model of Apple's recent cores: apple-m1 and its successors use that of the A7.
_CORES = "neoverse-n1", "neoverse-v2"
_PIECES, _PIECE_LENGTH = 200, 300

# ---- The cases, which have real models' channel counts on small maps


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _step(result: Tensor) -> None:
    result.backward(torch.ones_like(result))


def _deform_conv() -> Tensor:
    offset, mask, weight = _leaf(1, 18, 8, 12), _leaf(1, 9, 8, 12), _leaf(128, 64, 3, 3)
    return cvops.modulated_deform_conv2d(_leaf(1, 64, 8, 12), offset, mask, weight, padding=1)


def _attention(dtype: torch.dtype = torch.float32) -> Tensor:
    value, weights = _leaf(1, 340, 2, 32, dtype=dtype), _leaf(1, 340, 2, 4, 4, dtype=dtype)
    shapes, starts = torch.tensor([[16, 16], [8, 8], [4, 4], [2, 2]]), [0, 256, 320, 336]
    locations = torch.rand(1, 340, 2, 4, 4, 2, dtype=dtype, requires_grad=True)
    return cvops.ms_deform_attn(value, shapes, torch.tensor(starts), locations, weights)


def _boxes() -> Tensor:
    corners = torch.rand(32, 2) * 12
    return torch.cat([torch.zeros(32, 1), corners, corners + 7 + torch.rand(32, 2) * 12], 1)


def _blur(dtype: torch.dtype = torch.float32) -> Tensor:
    taps = torch.tensor([1.0, 3, 3, 1])
    return cvops.upfirdn2d(_leaf(1, 4, 129, 129, dtype=dtype), taps.outer(taps), padding=1)


def _sparse_conv() -> Tensor:
    sites = (torch.rand(1, 4, 12, 12) < 0.4).nonzero().int()
    features = cvops.SparseConvTensor(_leaf(len(sites), 64), sites, [4, 12, 12], 1)
    return cvops.SubMConv3d(64, 64, 3, padding=1)(features).features


def _leaky_relu(dtype: torch.dtype) -> Tensor:
    return cvops.fused_bias_leakyrelu(_leaf(1, 16, 64, 64, dtype=dtype), _leaf(16, dtype=dtype))


def _nms() -> object:
    corners = torch.rand(2000, 2) * 500
    boxes = torch.cat([corners, corners + 20 + torch.rand(2000, 2) * 80], 1)
    return cvops.nms(boxes, torch.rand(2000), 0.5)


_CASES: dict[str, Callable[[], object]] = {
    "Deformable convolution": _deform_conv,
    "Deformable convolution, step": lambda: _step(_deform_conv()),
    "Sparse convolution": _sparse_conv,
    "Sparse convolution, step": lambda: _step(_sparse_conv()),
    "Deformable attention": _attention,
    "Deformable attention, step": lambda: _step(_attention()),
    "Deformable attention, float16": lambda: _attention(torch.float16),
    "RoI align": lambda: cvops.roi_align(_leaf(1, 64, 32, 32), _boxes(), 7, 1.0, 2),
    "RoI pool": lambda: cvops.roi_pool(_leaf(1, 64, 32, 32), _boxes(), 7),
    "StyleGAN's blur": _blur,
    "StyleGAN's blur, float16": lambda: _blur(torch.float16),
    "Fused leaky ReLU, float16": lambda: _leaky_relu(torch.float16),
    "Fused leaky ReLU, bfloat16": lambda: _leaky_relu(torch.bfloat16),
    "Focal loss": lambda: cvops.sigmoid_focal_loss(_leaf(500, 80), torch.randint(81, (500,))),
    "CARAFE": lambda: cvops.carafe(_leaf(1, 16, 8, 24), _leaf(1, 25, 16, 48), 5, 1, 2),
    "NMS": _nms,
}

# ---- Recording a case's native calls as a C program

_PROGRAM = """
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include "cvops_kernels.h"

static char* contents(const char* path, size_t bytes) {
  char* data = aligned_alloc(64, bytes / 64 * 64 + 64);
  fread(data, 1, bytes, fopen(path, "rb"));
  return data;
}
static void* allocate(void* user, size_t bytes) { return aligned_alloc(64, bytes / 64 * 64 + 64); }

/* qemu's log names these two functions, and so shows where a kernel starts and ends. */
void start_counting(void) {}
void stop_counting(void) {}

static const CvopsLibrary* library;
static void call(const char* kernel, const DLTensor** tensors, int tensor_count,
                 const CvopsOption* options, int option_count) {
  const CvopsHost host = {NULL, allocate, NULL, 1};
  CvopsOutcome outcome;
  start_counting();
  int status = library->launch(kernel, &host, tensors, tensor_count, options, option_count,
                               &outcome);
  stop_counting();
  if (status != CVOPS_OK) fprintf(stderr, "%s\\n", outcome.message), exit(1);
}

int main(int count, char** arguments) {
  void* handle = dlopen(arguments[1], RTLD_NOW);
  if (!handle) fprintf(stderr, "%s\\n", dlerror()), exit(1);
  library = ((const CvopsLibrary* (*)(void))dlsym(handle, "cvops_library"))();
  CALLS
}
"""


def _braced(values: Any) -> str:
    return f"{{{', '.join(map(str, values))}}}"


def _c_tensor(tensor: Tensor | None, folder: Path) -> str:
    if tensor is None:
        return "NULL"
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    path = folder / f"{len(list(folder.iterdir()))}.bin"
    storage.numpy().tofile(path)
    data = f'contents("{path}", {len(storage)}) + {tensor.storage_offset() * tensor.itemsize}'
    codes = {torch.bfloat16: "kDLBfloat", torch.uint8: "kDLUInt", torch.bool: "kDLBool"}
    code = codes.get(tensor.dtype, "kDLFloat" if tensor.is_floating_point() else "kDLInt")
    dtype = _braced([code, 8 * tensor.itemsize, 1])
    shape, strides = (f"(int64_t[8]){_braced(x)}" for x in (tensor.shape, tensor.stride()))
    return f"&(DLTensor){_braced([data, '{kDLCPU}', tensor.ndim, dtype, shape, strides])}"


def _c_option(name: str, value: Any) -> str:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if isinstance(value, str):
        kind, member = "CVOPS_TEXT", f'.text = "{value}"'
    elif any(isinstance(each, float) for each in values):
        kind, member = "CVOPS_NUMBERS", f".numbers = {_braced(values).replace('inf', 'INFINITY')}"
    else:
        kind = "CVOPS_FLAG" if isinstance(value, bool) else "CVOPS_INTEGERS"
        member = f".integers = {_braced(map(int, values))}"
    return _braced([f'"{name}"', kind, len(values), _braced([member])])


def compile_replay(case: Callable[[], object], folder: Path) -> Path:
    """Returns an AArch64 program that makes the case's calls to the library that it is given."""
    calls: list[str] = []
    library = cpu.library()

    def launch(kernel: str, threads: int, device: int, stream: int, *arguments: Any) -> Any:
        tensors, options = arguments
        c_tensors = _braced(_c_tensor(each, folder) for each in tensors)
        c_options = _braced(_c_option(*each) for each in options.items())
        calls.append(
            f'call("{kernel}", (const DLTensor*[]){c_tensors}, {len(tensors)},'
            f" (CvopsOption[CVOPS_MAX_OPTIONS]){c_options}, {len(options)});"
        )
        return library.launch(kernel, threads, device, stream, tensors, options)

    recorder = mock.Mock(return_value=replace(library, launch=launch))
    torch.manual_seed(0)
    with mock.patch.multiple(cpu, library=recorder, library_for_brief_calls=recorder):
        case()
    source, program = folder / "replay.c", folder / "replay"
    source.write_text(_PROGRAM.replace("CALLS", "\n  ".join(calls)))
    include = Path(cpu.__file__).parents[1] / "include"
    subprocess.run(["aarch64-linux-gnu-gcc", f"-I{include}", source, "-o", program], check=True)
    return program


# ---- Counting instructions and modelling their cycles


def executed_blocks(program: Path, library: Path) -> list[list[str]]:
    """Returns the instructions of each basic block that the kernels execute, in their order."""
    log = program.with_suffix(".log")
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    subprocess.run([*qemu, "-d", "in_asm,exec,nochain", "-D", log, program, library], check=True)
    blocks: dict[int, list[str]] = {}
    executed, is_counting = [], False
    with log.open() as lines:
        for line in lines:
            if line.startswith("Trace"):
                if line.endswith("_counting\n"):
                    is_counting = line.endswith("start_counting\n")
                elif is_counting:
                    executed.append(blocks[int(line.split("/")[1], 16)])
            elif line.startswith("IN:"):
                block: list[str] = []
            elif line.startswith("0x"):
                address, _, instruction = line.split(maxsplit=2)
                if not block:
                    blocks[int(address[:-1], 16)] = block
                block.append(instruction)
    return executed


def _pieces(blocks: list[list[str]], count: int) -> Iterator[str]:
    instructions = chain.from_iterable(blocks)
    gap = max(count // _PIECES - _PIECE_LENGTH, 0)
    for _ in range(_PIECES):
        yield from islice(instructions, gap, gap + _PIECE_LENGTH)


def measure(program: Path, library: Path, mca: str) -> list[float]:
    """Returns the number of instructions, and then the estimated cycles on each core."""
    blocks = executed_blocks(program, library)
    count = sum(map(len, blocks))
    # The assembler wants a label where the log has an address, and llvm-mca follows no branch.
    with_address = r"^((?:bl?|b\.\w+|[ct]bn?z|adrp?) .*)#0x\w+$"
    sample = re.sub(with_address, r"\1label", "".join(_pieces(blocks, count)), flags=re.MULTILINE)
    figures: list[float] = [count]
    for core in _CORES:
        command = [mca, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=1", "-call-latency=1"]
        command += ["-all-views=false", "-summary-view"]
        report = subprocess.run(command, input=sample, capture_output=True, text=True, check=True)
        sampled, cycles = re.findall(r"(?:Instructions|Total Cycles): +(\d+)", report.stdout)
        figures.append(count * int(cycles) / int(sampled))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("libraries", nargs=2, type=Path, help="the old and the new library")
    parser.add_argument("--mca", default="llvm-mca", help="the command that runs llvm-mca")
    parser.add_argument("--only", default="", help="run only the cases whose names contain this")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Case | Instructions |", *(f"Cycles, {core} |" for core in _CORES))
    print("|---" * (2 + len(_CORES)) + "|")
    for name in (name for name in _CASES if options.only in name):
        with tempfile.TemporaryDirectory() as folder:
            program = compile_replay(_CASES[name], Path(folder))
            old, new = (measure(program, x.resolve(), options.mca) for x in options.libraries)
        cells = [f"{a / 1e3:,.0f} → {b / 1e3:,.0f} ({a / b:.1f}×) |" for a, b in zip(old, new)]
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
