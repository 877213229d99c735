"""Where a program's requests go."""
