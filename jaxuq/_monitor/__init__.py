"""The monitor: sequential tests for drift in the rows, and for harm in their labels."""
