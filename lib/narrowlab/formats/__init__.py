"""Formats, the quantized layer, whole-model conversion and checkpoints."""
