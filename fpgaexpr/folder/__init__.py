"""The output folder, and what a design stores in it."""
