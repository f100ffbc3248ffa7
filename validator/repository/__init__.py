"""What is in a model repository, on a disk or in a bucket."""
