"""What a calibrated detector learns from the labels that come back."""
