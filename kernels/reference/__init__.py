"""Every op in plain PyTorch: the oracle of the other back ends, and the fallback where neither can run."""
