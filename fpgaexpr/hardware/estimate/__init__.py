"""Predicts the resources of a scheduled design, before any synthesis."""
