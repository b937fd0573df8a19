"""The study of guards through real drift, with labels that come back."""
