"""A model as a graph of edges along its residual stream: naming them, estimating them, and cutting them."""
