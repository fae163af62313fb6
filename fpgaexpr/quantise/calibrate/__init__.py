"""Statistics of a real program on sample inputs, from which ranges are chosen."""
