"""Schedules a program for a processor: loops, register tiles and the arena."""
