"""The CPU back end: kernels written in Python and traced to LLVM."""
