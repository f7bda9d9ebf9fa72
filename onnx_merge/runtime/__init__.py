"""Running a graph in onnxruntime: in stages, backwards, and against another."""
