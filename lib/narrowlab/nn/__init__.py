"""The quantized modules."""
