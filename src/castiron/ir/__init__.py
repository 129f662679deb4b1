"""What a model is made of once it is read: buffers, formulas and the graph that joins them."""
