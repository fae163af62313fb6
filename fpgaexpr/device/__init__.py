"""The processors and FPGAs that designs are compiled for."""
