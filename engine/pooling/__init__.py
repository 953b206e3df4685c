"""The engine for models that make embeddings or scores, and write no text."""
