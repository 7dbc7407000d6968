"""The scripts behind the figures and constants in the docs. Run them from a clone, with `python -m`."""
