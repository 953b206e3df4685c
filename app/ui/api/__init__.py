"""The API tab."""
