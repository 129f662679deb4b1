"""Kernels that are traced to Triton, and run on an NVIDIA GPU or in Triton's interpreter."""
