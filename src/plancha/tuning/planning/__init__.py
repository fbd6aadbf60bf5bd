"""Sizing a fleet, by running the real scheduler against measured step times."""
