"""Models in the caller's own process, with vLLM's interfaces."""
