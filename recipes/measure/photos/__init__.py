"""Accuracy on photos, and the choice of the heads' constants."""
