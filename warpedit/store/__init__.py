"""The workspace: its files, its history, and its older formats."""
