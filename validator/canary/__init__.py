"""Check a candidate repository on a throwaway Triton."""
