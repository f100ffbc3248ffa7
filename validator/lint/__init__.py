"""Everything about a model repository that can be known with no server."""
