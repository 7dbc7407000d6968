"""Accuracy on sentences."""
