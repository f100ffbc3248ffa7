"""Read a repository in S3, GCS or Azure through a local folder of the same shape. Nothing here writes to a bucket."""
