"""Vectors in, logits out: one file for each head, behind one protocol."""

from warpedit.catalogue.heads.appended import AppendedHead
from warpedit.catalogue.heads.gkeal import GkealHead
from warpedit.catalogue.heads.head import Head, Objective, Readout
from warpedit.catalogue.heads.logistic import LogisticHead
from warpedit.catalogue.heads.named import with_names
from warpedit.catalogue.heads.prototype import PrototypeHead
from warpedit.catalogue.heads.whitened import WhitenedHead

HEADS: dict[str, type[Head]] = {
    "prototype": PrototypeHead,
    "whitened": WhitenedHead,
    "logistic": LogisticHead,
    "gkeal": GkealHead,
    "appended": AppendedHead,
}
USUAL_HEADS = {"image": "whitened", "text": "logistic"}  # for a new head, by what the model reads

__all__ = [
    "HEADS",
    "USUAL_HEADS",
    "AppendedHead",
    "GkealHead",
    "Head",
    "LogisticHead",
    "Objective",
    "PrototypeHead",
    "Readout",
    "WhitenedHead",
    "with_names",
]
