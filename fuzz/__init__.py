"""Random programs, and the independent checks that they are held to."""
