"""A model larger than the GPU: experts, or whole layers, in host memory."""
