"""Takes a verified design to a board: its project, its image, and the serial link to it."""
