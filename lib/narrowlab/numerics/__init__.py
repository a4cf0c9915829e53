"""Number formats bit for bit, in plain PyTorch that runs on any device."""
