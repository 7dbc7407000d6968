"""Which layers to rotate: patterns, the automatic choice, and the layers that must be refused."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby

import torch
from torch import nn
from torch.nn.utils import parametrize

from warpedit.errors import WarpeditError, listing, suggest
from warpedit.rotation.batches import Batch
from warpedit.rotation.capture import watching
from warpedit.rotation.views import Layer, as_layer, weight_attribute

# "auto" takes whole blocks from the end until it has this share of the layers: a ResNet's last stage, or
# the last two of a transformer's twelve blocks.
_AUTO_SHARE = 1 / 6
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
UNREACHED = "calibration never reached it"


@dataclass(frozen=True)
class Selection:
    layers: list[Layer]
    skipped: dict[str, str]  # name → reason, under "auto" only


def select_layers(
    model: nn.Module, patterns: str | Sequence[str], example: Batch, prefix: str = "", share: float = _AUTO_SHARE
) -> Selection:
    """The layers that `patterns` name, checked on one forward pass of `example`.

    A named layer that this batch does not reach is kept, since a later batch may reach it. Patterns may
    be written with or without `prefix`, the path of `model` in a wrapper. "auto" takes `share` of the layers.
    """
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    auto = patterns == ["auto"]
    modules = {n: m for n, m in model.named_modules() if weight_attribute(m) or _is_quantised(m)}
    if not auto:
        modules = {name: modules[name] for name in _matching(model, patterns, list(modules), prefix)}
    refused = refused_by_inspection(model, modules)
    layers = {name: as_layer(name, module) for name, module in modules.items() if name not in refused}

    order: dict[str, None] = {}
    with watching(model, list(layers.values()), lambda call: order.setdefault(call.layer.name)) as capture:
        example.run(model)
    for name in layers.keys() - order.keys():
        if name in capture.transformed:
            refused[name] = "its weight is standardised or otherwise transformed before use"
        elif auto:
            refused[name] = UNREACHED
    refused = {name: refused[name] for name in modules if name in refused}

    if not auto:
        refuse(refused)
        return Selection(list(layers.values()), {})
    if not order:
        raise WarpeditError("No layer of this model can be rotated." + _reasons(refused))
    return Selection([layers[name] for name in _last_blocks(list(order), share)], refused)


def refuse(reasons: dict[str, str]) -> None:
    if reasons:
        raise WarpeditError(f"These layers cannot be rotated; leave them out, or use layers='auto':{_reasons(reasons)}")


def _reasons(reasons: dict[str, str]) -> str:
    return listing(f"{name}: {reason}" for name, reason in reasons.items())


def _matching(model: nn.Module, patterns: list[str], supported: list[str], prefix: str) -> list[str]:
    if not patterns:
        raise WarpeditError("layers is empty. Give module names, globs or 'auto'.")
    everything = dict(model.named_modules())
    chosen: set[str] = set()
    for pattern in patterns:
        roots = [name for name in everything if _matches(name, pattern)]
        roots = roots or [name for name in everything if _matches(f"{prefix}{name}".rstrip("."), pattern)]
        if not roots:
            raise WarpeditError(f"No module matches {pattern!r}.{suggest(pattern, everything)}")
        inside = {n for n in supported for root in roots if not root or f"{n}.".startswith(f"{root}.")}
        if not inside:
            raise WarpeditError(
                f"{pattern!r} ({type(everything[roots[0]]).__name__}) holds no layer that can be rotated. "
                "Choose Linear, Conv1d/2d/3d, MultiheadAttention or transformers' Conv1D layers."
            )
        chosen |= inside
    return [name for name in supported if name in chosen]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _is_quantised(module: nn.Module) -> bool:
    return ".quantized" in type(module).__module__ and callable(getattr(module, "weight", None))


def refused_by_inspection(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, str]:
    owners = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = model.get_submodule(name.rpartition(".")[0])
        owners[id(parameter)].append((name, owner))
    refused = {}
    for name, module in modules.items():
        attribute = weight_attribute(module) or "weight"
        weight = getattr(module, attribute)
        twins = [twin for twin, owner in owners[id(weight)] if owner is not module]
        if parametrize.is_parametrized(module) or type(weight) is torch.Tensor:
            refused[name] = "its weight is already parametrized, normalised or pruned"
        elif type(weight) is not nn.Parameter or weight.dtype not in _FLOATS:
            refused[name] = "its weight is quantised"
        elif hasattr(module, "weight_fake_quant"):
            refused[name] = "its weight is quantised before use"
        elif twins:
            refused[name] = f"its weight is tied to {twins[0]}"
    return refused


def _last_blocks(order: list[str], share: float) -> list[str]:
    """The layers of the last blocks, given in the order of execution, without the head."""
    blocks = [list(names) for _, names in groupby(order, _block_of)]
    sizes = [len(block) for block in blocks]
    if max(sizes) > 1:  # single layers after the last real block are the pooler and the head
        blocks = blocks[: max(i for i, size in enumerate(sizes) if size > 1) + 1]
    elif len(blocks) > 1:
        blocks.pop()
    wanted = max(1, int(share * sum(map(len, blocks))))
    chosen: list[str] = []
    while len(chosen) < wanted:
        chosen = blocks.pop() + chosen
    return chosen


def _block_of(name: str) -> str:
    """`layer4.0` for `layer4.0.conv1`: the path up to its first index."""
    parts = name.split(".")
    first = next((i for i, part in enumerate(parts) if part.isdigit()), len(parts))
    return ".".join(parts[: first + 1])
