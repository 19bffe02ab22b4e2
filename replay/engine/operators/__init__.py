"""One operator per file, with its kernels beside it."""
