"""Chooses the width and the format of every value and weight."""
