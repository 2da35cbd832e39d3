"""Shows torch and NumPy tensors to the core as plain memory, and back."""
