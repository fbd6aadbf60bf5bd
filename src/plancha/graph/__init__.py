"""The operations in which models are written, and the graph that records them."""
