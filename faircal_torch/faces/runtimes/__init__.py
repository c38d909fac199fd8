"""Running a face model fast, in torch or in onnxruntime."""
