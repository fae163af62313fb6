"""Builds generated C and runs it, on the host or in an emulator."""
