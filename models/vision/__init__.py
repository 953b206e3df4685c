"""Images: transformers' processors and vision towers, and how their output enters a language model."""
