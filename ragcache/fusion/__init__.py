"""Fusion: place stored KV, choose the tokens to repair, recompute them. Tensors in, tensors out."""
