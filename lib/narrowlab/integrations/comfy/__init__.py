"""ComfyUI's checkpoints."""
