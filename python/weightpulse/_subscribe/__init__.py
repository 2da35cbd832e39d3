"""Shows the core the memory of whatever a worker passes."""
