"""Finds out where saving and loading put each element, by running them on meta tensors."""
