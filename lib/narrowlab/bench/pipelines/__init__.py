"""Loading a diffusers pipeline, and drawing with variants of its denoiser."""
