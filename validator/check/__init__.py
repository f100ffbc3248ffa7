"""The check: plan cases, run probes, fill a table, and take the worst result. Start reading at `engine.py`."""
