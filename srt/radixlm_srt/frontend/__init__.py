"""The caller's process: it prepares jobs, sends them to the core, and turns tokens into text."""
