"""What lies between the products of a fused block, each in one pass over its input."""
