"""The operations in which models are written, the graph that records them, and its passes."""
