"""`nybble bench gpu` and `nybble bench kernels`. They need no network and no web packages."""
