"""Maths on plain arrays. Nothing here imports onnx or onnxruntime."""
