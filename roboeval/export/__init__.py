"""Exporting a policy to ONNX and its rollouts to a dataset, and checking an export."""
