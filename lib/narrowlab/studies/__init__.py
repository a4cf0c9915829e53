"""The experiments behind the notebooks, their parameters, and the runner that they share."""
