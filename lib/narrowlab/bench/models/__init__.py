"""Loading any model with its inputs, probing its layers, and solving for a recipe."""
