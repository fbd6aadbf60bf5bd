"""Profiling an engine, and choosing its schedule, its KV cache and its fleet."""
