"""`Program.compile`: traces a body, and uses the trace to make its runs wait less."""
