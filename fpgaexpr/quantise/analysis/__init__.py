"""Facts about a real program that follow from its structure alone, with no data."""
