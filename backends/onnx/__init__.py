"""How ops are exported to ONNX, where tracing the Python backend would not do."""
