"""Turns a trainer's tensors into those of a quantised checkpoint. It needs compressed-tensors."""
