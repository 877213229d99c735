"""`Program.run_batch`, and its checkpoint file."""
