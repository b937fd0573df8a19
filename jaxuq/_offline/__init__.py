"""Judging activations that another framework saved, for users who write no JAX."""
