"""Rewrites a real program in integer arithmetic, once its formats are chosen."""
