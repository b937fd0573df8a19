"""Conformal prediction intervals for a regressor."""
