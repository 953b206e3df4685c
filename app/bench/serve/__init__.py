"""A load test of any OpenAI-compatible server, over HTTP. Nothing here imports torch."""
