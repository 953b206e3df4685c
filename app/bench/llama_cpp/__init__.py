"""The comparison with llama.cpp, whose programs the user builds."""
