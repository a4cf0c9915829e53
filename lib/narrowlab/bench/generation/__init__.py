"""What decode.ipynb needs: a language model, its contenders, and the measures of `generate`."""
