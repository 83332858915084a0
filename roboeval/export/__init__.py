"""Exporting to ONNX, and checking that two checkpoints are one policy."""
