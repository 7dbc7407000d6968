"""Folders, tables and in-memory images as named photos."""
