"""WaRP for any torch model: layer views, bases, importance, masks and folding."""
