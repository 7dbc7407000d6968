"""WaRP for any torch model: layer views, bases, importance, masks, folding, and the protected LoRA adapter."""
