"""What the backends for transformers and diffusers share. docs/huggingface.md describes them."""
