"""Finds a model's weights in a checkpoint, and gives them the keys of the stock architecture."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

from warpedit.encoders.checkpoints import Checkpoint, plain_key
from warpedit.errors import WarpeditError, listing

logger = logging.getLogger(__name__)

_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged|shadow)", re.IGNORECASE)


class Mismatch(WarpeditError):
    """The checkpoint is of another architecture."""

    def __init__(self, checkpoint: Checkpoint, model: str, faults: Sequence[str]) -> None:
        super().__init__(
            f"{checkpoint.name} does not fit {model}. Give as --model the architecture that it was trained as, and "
            f"its --image-size.{listing(faults, most=6)}"
        )
        self.count = len(faults)


def fill(model: nn.Module, heads: Sequence[str], checkpoint: Checkpoint, name: str) -> int | None:
    """Load `checkpoint` into `model`, whose `heads` take its number of classes. None if it has no head."""
    state = stock_state(model, heads, checkpoint, name, adopt=True)
    count = class_count(state, heads)
    for layer in map(model.get_submodule, heads if count else []):
        for key, tensor in list(layer.named_parameters()):
            setattr(layer, key, nn.Parameter(tensor.new_zeros(count or 0, *tensor.shape[1:])))
    own = model.state_dict()
    optional = () if count else tuple(f"{head}." for head in heads)
    # Versions of a library differ in which counters and index tables they save.
    needed = [key for key, tensor in own.items() if tensor.is_floating_point() and not key.startswith(optional)]
    faults = [f"{key} is missing" for key in needed if key not in state]
    faults += [f"{key} is not in the model" for key in state if key not in own and state[key].is_floating_point()]
    faults += [
        wrong_shape(key, tensor.shape, own[key].shape)
        for key, tensor in state.items()
        if key in own and tensor.shape != own[key].shape
    ]
    if faults:
        raise Mismatch(checkpoint, name, faults)
    own.update({key: tensor for key, tensor in state.items() if key in own})
    model.load_state_dict(own)
    return count


def wrong_shape(key: str, found: Sequence[int], wanted: Sequence[int]) -> str:
    return f"{key} has the shape {tuple(found)}, and the model's has {tuple(wanted)}"


def class_count(state: dict[str, Tensor], heads: Sequence[str]) -> int | None:
    weight = state.get(f"{heads[0]}.weight") if heads else None
    return None if weight is None else len(weight)


def stock_state(
    model: nn.Module, heads: Sequence[str], checkpoint: Checkpoint, name: str, *, adopt: bool = False
) -> dict[str, Tensor]:
    """The part of `checkpoint` that is this model, with each head as the plain layer that the model has.

    With `adopt`, for models that have one way to pool, a lone linear layer beside a headless model is its head.
    """
    own = {plain_key(key): key for key in model.state_dict()}
    base = f"{getattr(model, 'base_model_prefix', '')}."  # transformers also loads a model without its head
    prefix = _prefix(checkpoint, own.keys() | {key.removeprefix(base) for key in own}, name)
    found = _under(checkpoint, prefix)
    state = {own.get(key, key): tensor for key, tensor in found.items()}
    for head in heads:
        _straighten(state, head, own.values(), checkpoint.name)
    beside = _layers_beside(checkpoint, prefix)
    if adopt and len(heads) == len(beside) == 1 and class_count(state, heads) is None:
        layer = _under(checkpoint, f"{beside[0]}.")
        if layer["weight"].shape[1:] == model.get_parameter(f"{heads[0]}.weight").shape[1:]:
            logger.warning("Taking %s as the head, on the pooled features of %s.", beside.pop(), prefix[:-1])
            state |= {f"{heads[0]}.{key}": tensor for key, tensor in layer.items()}
    if beside:
        logger.warning("%s has layers outside %s, which are left out:%s", checkpoint.name, name, listing(beside, 3))
    for head in heads:
        if f"{head}.weight" in state and f"{head}.bias" in own:
            state.setdefault(f"{head}.bias", torch.zeros(len(state[f"{head}.weight"])))
    return state


def _under(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in checkpoint.tensors.items() if key.startswith(prefix)}


def _layers_beside(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """The other layers of a module that wraps the model at `prefix`. A loss's class weights are no layer."""
    parent, tensors = prefix[: prefix.rfind(".", 0, -1) + 1], checkpoint.tensors
    keys = [key for key in tensors if key.startswith(parent) and not key.startswith(prefix)]
    layers = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    layers = [layer for layer in layers if not _AVERAGED.search(layer.removeprefix(parent))]
    return [layer for layer in layers if tensors[f"{layer}.weight"].ndim > 1 or f"{layer}.bias" in tensors]


def _prefix(checkpoint: Checkpoint, keys: Collection[str], name: str) -> str:
    """The path under which most of `keys` are found."""
    votes: Counter[str] = Counter()
    for key in checkpoint.tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        votes.update(key[:start] for start in starts if key[start:] in keys)
    if not votes:
        fault = f"its keys are like {next(iter(checkpoint.tensors))}, and the model's like {min(keys)}"
        raise Mismatch(checkpoint, name, [fault, *(f"{key} is missing" for key in sorted(keys))])
    most = max(votes.values())
    best = [prefix for prefix, count in votes.items() if count == most]
    chosen, *rivals = [prefix for prefix in best if not _AVERAGED.search(prefix)] or best
    ours = _under(checkpoint, chosen)
    for rival in rivals if 3 * most > len(keys) else []:
        if any(not torch.equal(ours.get(key, tensor), tensor) for key, tensor in _under(checkpoint, rival).items()):
            raise WarpeditError(
                f"{checkpoint.name} holds two such models, under {chosen[:-1]!r} and {rival[:-1]!r}. "
                "Save the one that you want in a file of its own."
            )
    if averaged := [prefix for prefix in best if prefix != chosen and _AVERAGED.search(prefix)]:
        logger.warning(
            "Using the weights under %r. For the averaged ones, save %r in a file of its own.",
            chosen[:-1],
            averaged[0][:-1],
        )
    return chosen


def _straighten(state: dict[str, Tensor], head: str, own: Collection[str], source: str) -> None:
    """Move a linear layer that sits elsewhere in the head, as behind a Dropout, to its stock place."""
    part = f"{head.partition('.')[0]}."
    layers = [key for key in state if key.startswith(part) and key.endswith(".weight") and state[key].ndim > 1]
    strays = [key for key in layers if key not in own]
    if len(strays) + (f"{head}.weight" in state) > 1:
        raise WarpeditError(
            f"{source} has a head with hidden layers ({', '.join(layers)}), where the architecture has one linear "
            f"layer, so no export of it would load. Drop the keys under {part[:-1]!r}, and give --base for a new head."
        )
    for stray in strays:
        state[f"{head}.weight"] = state.pop(stray)
        if (bias := state.pop(stray.removesuffix("weight") + "bias", None)) is not None:
            state[f"{head}.bias"] = bias
