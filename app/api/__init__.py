"""The HTTP API: OpenAI's and Anthropic's shapes, and the guards before them."""
