"""Turns what a trainer passes into a step: first a plan, and then its batches of tensors."""
