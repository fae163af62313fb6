"""Word-level netlists, and their division into pipeline stages."""
