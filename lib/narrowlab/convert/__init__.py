"""Whole models: planning, quantizing, recipes, adapters and checkpoints."""
