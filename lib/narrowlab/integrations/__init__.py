"""Other libraries: their formats, their files and their models."""
