"""The layer `input`: which of a model's arguments it holds, and in what summary."""
