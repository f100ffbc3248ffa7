"""Read the files that users have."""
