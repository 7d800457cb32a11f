"""Prints the boxes that the exported detector finds in a scan. It imports no torch or cvops."""

from __future__ import annotations

import argparse
import sys

import numpy as np
import onnxruntime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help='the path from cvops.library_path("onnxruntime")')
    parser.add_argument("model", help="the .onnx file")
    parser.add_argument("scan", help="float32 rows of x, y, z and intensity, as KITTI's")
    options = parser.parse_args()

    settings = onnxruntime.SessionOptions()
    settings.register_custom_ops_library(options.library)
    session = onnxruntime.InferenceSession(options.model, settings, ["CPUExecutionProvider"])
    points = np.fromfile(options.scan, np.float32).reshape(-1, 4)
    (boxes,) = session.run(["boxes"], {"points": points})
    np.savetxt(sys.stdout, boxes, "%.4f")


if __name__ == "__main__":
    main()
