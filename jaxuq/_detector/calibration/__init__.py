"""The steps of `calibrate`, a file for each. `chain.py` has their order."""
