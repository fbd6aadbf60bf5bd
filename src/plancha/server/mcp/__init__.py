"""Tools that the server itself runs, on the MCP servers that its operator has named."""
