"""Benchmarks on an NVIDIA GPU, with random weights of real shapes. They need a CUDA build of PyTorch."""
