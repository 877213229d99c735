"""HTTP alone: routes, guards, event streams and metrics."""
