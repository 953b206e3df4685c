"""`nybble quantize` and `nybble eval`, apart from their command lines: text, the engine's part, and reports."""
