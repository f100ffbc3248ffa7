"""The checks. Each is a pure function of the table: it yields the probes that it needs, and returns its result."""
