"""Features in, logits out: one file for each head, behind one protocol."""

from collections.abc import Mapping

from torch import Tensor, nn

from warpedit.heads.appended import AppendedHead
from warpedit.heads.gkeal import GkealHead, KernelClassifier
from warpedit.heads.head import Head, linear
from warpedit.heads.logistic import LogisticHead
from warpedit.heads.prototype import PrototypeHead
from warpedit.heads.whitened import WhitenedHead

HEADS: dict[str, type[Head]] = {
    "prototype": PrototypeHead,
    "whitened": WhitenedHead,
    "logistic": LogisticHead,
    "gkeal": GkealHead,
    "appended": AppendedHead,
}
USUAL_HEADS = {"image": "whitened", "text": "logistic"}  # for a new head, by what the model reads


def readout_from(tensors: Mapping[str, Tensor], temperature: float = 1.0) -> nn.Module:
    """The module that a head built, from its state dict, with its logits divided by `temperature`."""
    weight = tensors["weight"] / temperature if temperature != 1 else tensors["weight"]
    if "centres" in tensors:
        return KernelClassifier(tensors["centres"], tensors["beta"], weight)
    return linear(weight, tensors["bias"] / temperature)
