"""Turns live requests into samples, by way of Triton's traces."""
