"""Tool calls and reasoning: how a model writes them, how to ask for them, and how to read them."""
