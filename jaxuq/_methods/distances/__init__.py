"""The default method: distances to every class, stacked with the logits."""
