"""A model as GGUF describes it: its keys as a config.json's settings and back, and its tensors' names."""
