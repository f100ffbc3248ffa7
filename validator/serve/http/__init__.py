"""The HTTP side, which only reads the worker's snapshot."""
