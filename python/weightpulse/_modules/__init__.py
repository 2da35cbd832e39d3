"""Sees a torch module as the checkpoint that it would save."""
