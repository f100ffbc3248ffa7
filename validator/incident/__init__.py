"""What happened with one engine."""
