"""The command line. Command modules import nothing heavy at the top."""
