"""Live controls for JupyterLab."""
