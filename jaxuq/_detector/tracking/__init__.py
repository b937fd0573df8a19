"""What a regressor learns from the targets that come back."""
