"""What tells which model some rows came from: its weights, its head and their axes."""
