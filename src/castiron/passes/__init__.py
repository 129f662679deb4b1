"""Graph to graph, then graph to kernels, then kernels to a memory plan."""
