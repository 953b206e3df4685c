"""Runs engines in child processes, and decides which model is loaded."""
