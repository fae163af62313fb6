"""External programs: finding them, and building and running generated code with them."""
