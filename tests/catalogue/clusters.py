"""Vectors in clusters, which stand for what an encoder gives."""

import zlib

import numpy as np

from warpedit import Catalogue

HEADS = ("whitened", "logistic", "prototype", "gkeal")
NAMES = ("cup", "pen", "key")
WIDTH = 32


def cluster(name, count=5, first=0):
    """Vectors (count, WIDTH) around a centre that belongs to the class `name`."""
    key = zlib.crc32(name.encode())
    centre = np.random.default_rng(key).normal(0, 1, WIDTH)
    noise = [np.random.default_rng([key, index + 1]).normal(0, 0.3, WIDTH) for index in range(first, first + count)]
    return (centre + np.array(noise)).astype(np.float32)


def labelled(names=NAMES, count=5, first=0):
    """The vectors and labels of these classes."""
    return np.concatenate([cluster(name, count, first) for name in names]), np.repeat(names, count).tolist()


def taught(head="whitened", names=NAMES, count=5):
    """A catalogue whose examples have ids such as "cup-0"."""
    catalogue = Catalogue(head)
    catalogue.add(*labelled(names, count), ids=[f"{name}-{index}" for name in names for index in range(count)])
    return catalogue


PROBES = labelled([*NAMES, "mug", "other"], 2, first=90)[0]


def scores(catalogue, vectors=PROBES):
    """Every class's score on each vector, keyed by row and class name."""
    answers = catalogue.predict(vectors, top=10_000)
    return {(answer["input"], one["label"]): one["score"] for answer in answers for one in answer["top"]}
