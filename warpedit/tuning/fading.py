"""The residual branches of any image model, and fading the last of them.

A network's last blocks turn what it sees into evidence for its own classes, and drop the rest. Scaling their
branches down lets the earlier, more general features through to the head, and leaves an ordinary model.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.tuning.weights import trainable

_FAINTEST = 0.1  # not 0, so that sessions can still tune the branch


def branch_ends(model: nn.Module, example: Tensor) -> list[str]:
    """For each residual branch, in the order of execution, the module whose own parameters scale its output.

    `model` is hooked while this runs, so nothing else may be using it.
    """
    names = {module: name for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    makers: dict[Any, nn.Module] = {}  # by the autograd node of their output
    inputs: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and len(given) == 1 and isinstance(given[0], Tensor):
            makers.setdefault(output.grad_fn, module)
            inputs[module] = given[0].detach()

    with ExitStack() as hooks, trainable(model, []):
        for module in names:
            hooks.enter_context(module.register_forward_hook(note))
        depths = _depths(model(example.clone().requires_grad_()).grad_fn)
    sums = [node for node in sorted(depths, key=depths.__getitem__) if _is_sum(node)]
    ends = [_maker(max(_sources(node), key=depths.__getitem__), makers, depths) for node in sums]
    return [names[end] for end in dict.fromkeys(ends) if end is not None and _scales_its_output(end, inputs[end])]


@torch.no_grad()
def fade(model: nn.Module, ends: Sequence[str]) -> None:
    """Scale these branches down, each further than the one before. Other holders of the tensors see no change."""
    for name, factor in zip(ends, torch.linspace(1, _FAINTEST, len(ends) + 1)[1:].tolist(), strict=True):
        module = model.get_submodule(name)
        for key, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, key, nn.Parameter(factor * parameter, requires_grad=False))


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _is_sum(node: Any) -> bool:
    return node.name().startswith("AddBackward") and len(_sources(node)) == 2


def _depths(last: Any) -> dict[Any, int]:
    """The longest path from the input to each node. It does not recurse, since graphs are deep."""
    depths: dict[Any, int] = {}
    waiting = [] if last is None else [last]
    while waiting:
        if unknown := [source for source in _sources(waiting[-1]) if source not in depths]:
            waiting += unknown
        else:
            node = waiting.pop()
            depths[node] = 1 + max((depths[source] for source in _sources(node)), default=0)
    return depths


def _maker(node: Any, makers: dict[Any, nn.Module], depths: dict[Any, int]) -> nn.Module | None:
    """The last module before `node`, past reshapes and gates, which are deeper than what they multiply."""
    while node not in makers:
        if _is_sum(node) or not _sources(node):
            return None
        node = min(_sources(node), key=depths.__getitem__)
    return makers[node]


@torch.no_grad()
def _scales_its_output(module: nn.Module, given: Tensor) -> bool:
    halved = {key: parameter / 2 for key, parameter in module.named_parameters(recurse=False)}
    whole = module(given.clone())
    half = torch.func.functional_call(module, halved, given.clone())
    return bool((whole - 2 * half).abs().max() <= 1e-3 * whole.abs().max())
