"""Every op as a Triton kernel, for NVIDIA cards from Ampere on. docs/gpu.md describes the layouts and the checks."""
