"""The CPU back end: C with vector intrinsics, in a plain shared library that ctypes loads."""
