"""Operations: each a plain PyTorch reference and its fast implementations."""
