"""The transformers path: its modules run a model that has no native family, with our weights and our attention."""
