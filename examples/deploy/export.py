"""Exports the detector for any number of points, as an AOTInductor package or to ONNX."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from detector import build_detector
from torch._inductor import aoti_compile_and_package

import cvops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a file that ends in .pt2 or .onnx")
    parser.add_argument("--device", default="cpu", help="where a .pt2 package will run")
    options = parser.parse_args()
    if options.output.suffix not in (".pt2", ".onnx"):
        parser.error(f"{options.output} ends in neither .pt2 nor .onnx")

    detector = build_detector().to(options.device)
    inputs = (torch.rand(1000, 4, device=options.device),)
    shapes = {"points": {0: torch.export.Dim("count", min=0)}}
    if options.output.suffix == ".pt2":
        program = torch.export.export(detector, inputs, dynamic_shapes=shapes)
        aoti_compile_and_package(program, package_path=str(options.output))
        return
    # Without this, the convolutions would become standard operators, which are much slower.
    with cvops.use_onnx_nodes():
        torch.onnx.export(
            detector,
            inputs,
            options.output,
            dynamic_shapes=shapes,
            output_names=["boxes"],
            dynamo=True,
            external_data=False,
        )


if __name__ == "__main__":
    main()
