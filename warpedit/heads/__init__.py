"""Features in, logits out: one file for each head, behind one protocol."""

from warpedit.heads.appended import AppendedHead
from warpedit.heads.gkeal import GkealHead
from warpedit.heads.head import Head
from warpedit.heads.prototype import PrototypeHead
from warpedit.heads.whitened import WhitenedHead

HEADS: dict[str, type[Head]] = {
    "prototype": PrototypeHead,
    "whitened": WhitenedHead,
    "gkeal": GkealHead,
    "appended": AppendedHead,
}
