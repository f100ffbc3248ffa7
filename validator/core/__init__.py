"""What every layer shares: results, settings, errors, tensors, files and processes."""
