"""How a weight is stored, and which op multiplies by it."""
