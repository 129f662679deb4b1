"""Text generation: one scheduler and one step serve a prompt, a stream and a batch alike."""
