"""Writing GGUF files: the reader in `models.checkpoint.gguf`, run backwards."""
