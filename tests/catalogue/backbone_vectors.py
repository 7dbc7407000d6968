"""Vectors like a backbone's: a part that all share, a part for the class, and a part of the input's own."""

import zlib

import numpy as np

from warpedit import Catalogue

WIDTH = 128


def direction(name):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(WIDTH)


def inputs(name, count=5, first=0, spread=0.6):
    own = [direction(f"{name}/{index}") for index in range(first, first + count)]
    return (0.5 * direction("shared") + direction(name) + spread * np.array(own)).astype(np.float32)


def look_alikes(name, count=5, first=0):
    """Inputs of another class, which is much like `name`."""
    return inputs(name, count, 1000 + first, spread=0.4) + 0.5 * direction(f"twin of {name}").astype(np.float32)


def strangers(count):
    return np.concatenate([inputs(f"stranger {index // 5}", 1, index) for index in range(count)])


def taught(names=("cup", "pen", "key"), shots=5, head="whitened"):
    catalogue = Catalogue(head)
    catalogue.add(np.concatenate([inputs(name, shots) for name in names]), np.repeat(names, shots))
    return catalogue
