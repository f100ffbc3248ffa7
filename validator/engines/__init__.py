"""Build TensorRT engines from ONNX files, and read what a plan holds."""
