"""Recognising the model behind some rows, by its weights, head or principal axes."""
