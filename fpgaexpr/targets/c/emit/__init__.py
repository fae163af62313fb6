"""Prints a scheduled program as C."""
