"""The sidecar. One worker probes and acts; HTTP reads the snapshot that the worker last published."""
