"""A classifier as a value: its classes, its examples, and the one path from an input to an answer."""
