"""A classifier as one ONNX model, from pixels to the decision. Start with `command.py`."""
