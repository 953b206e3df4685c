"""Checkpoints: their files, their formats, and the methods that quantize them."""
