"""What the machine is, and what works on it."""
