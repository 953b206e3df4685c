"""Algorithms that choose codes, one to a file."""
