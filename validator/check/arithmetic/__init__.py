"""Errors and limits. Pure: arrays and values in, values out."""
