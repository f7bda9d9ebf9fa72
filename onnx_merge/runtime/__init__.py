"""Running a net in onnxruntime: whole, a few layers at a time, or backwards for its gradients."""
