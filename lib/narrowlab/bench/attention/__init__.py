"""What `attention.ipynb` measures on."""
