"""A model's files: where they are, and what their settings say."""
