"""What clients ran on each engine, from its load until it is replaced, and when it was found faulty."""
