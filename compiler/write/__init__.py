"""From the IR to ONNX files, graphsurgeon graphs, pictures and pages."""
