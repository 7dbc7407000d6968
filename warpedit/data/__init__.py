"""Folders, archives, tables, datasets and objects in memory as named photos or sentences."""
