"""The ONNX frontend. It maps names, versions and attributes onto the operators."""
