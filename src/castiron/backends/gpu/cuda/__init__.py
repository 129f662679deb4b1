"""NVIDIA GPUs, through the driver alone: no PyTorch, no CUDA toolkit and no C compiler."""
