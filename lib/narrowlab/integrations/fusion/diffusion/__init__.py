"""The parts from which the fused blocks of diffusion transformers are built."""
