"""The inputs that a check sends: generated ones, and the user's samples."""
