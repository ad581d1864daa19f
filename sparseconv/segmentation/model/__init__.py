"""What a model is: its inputs, its network and its file."""
