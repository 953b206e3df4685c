"""Model families over shared layers, and the loader that fills them."""
