"""Statistics of a model's inputs, which show what its first layer throws away."""
