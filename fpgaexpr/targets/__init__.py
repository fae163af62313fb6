"""Back ends: printers of a lowered program."""
