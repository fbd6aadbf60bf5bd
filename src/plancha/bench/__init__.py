"""Putting load on any OpenAI-compatible server, and reporting how it did."""
