"""From a state's items to its messages, and to the text that the model is given."""
