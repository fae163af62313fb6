"""The target `c`: C99 with no heap and no dependencies, for microcontrollers and the host."""
