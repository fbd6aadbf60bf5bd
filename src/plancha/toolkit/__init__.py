"""What the tools share: an HTTP client, readers of tables, and terminal output."""
