"""Number formats: passes from a real program to an integer or IEEE one."""
