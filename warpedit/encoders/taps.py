"""Reads the input of a model's last layers without changing the model while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, cast

from torch import Tensor, nn

_INPUTS: ContextVar[dict[nn.Module, Tensor] | None] = ContextVar("tapped_inputs", default=None)


class _Tapped(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        if (seen := _INPUTS.get()) is not None:
            seen[self] = inputs
        return super().forward(inputs)

    def __reduce_ex__(self, protocol: Any) -> Any:  # pickle cannot find a class that was made at run time
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@cache
def _tapped(kind: type) -> type:
    return type(kind.__name__, (_Tapped, kind), {})


def _blank(kind: type) -> Any:
    return object.__new__(_tapped(kind))


def tap(layer: nn.Module) -> None:
    """Make `layer` report to `listening`. Its name, its tensors and its output stay as they are."""
    if not isinstance(layer, _Tapped):
        layer.__class__ = _tapped(cast(type, type(layer)))


@contextmanager
def listening() -> Iterator[dict[nn.Module, Tensor]]:
    """The input of each tapped layer that this thread runs."""
    seen: dict[nn.Module, Tensor] = {}
    token = _INPUTS.set(seen)
    try:
        yield seen
    finally:
        _INPUTS.reset(token)
