"""`review` picks rows to label, and `update` learns from their labels."""
