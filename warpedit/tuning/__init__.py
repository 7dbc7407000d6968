"""Sessions that change the encoder, and training on a base set.

`sessions.py` is the way in. It gives a few shots to `few_shot.py`, and a large session to `adapting.py`.
"""
