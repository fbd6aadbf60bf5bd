"""Tools for trusting answers. They work on any OpenAI-compatible server."""
