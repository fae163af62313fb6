"""Where and when each operation runs."""
