"""A value that is read or computed when it is first needed."""

from collections.abc import Callable
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """It takes no lock, so a reader never waits for a writer. Two threads may both do the work, to the same end."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make

    @classmethod
    def of(cls, value: T) -> Self:
        return cls(lambda: value)

    def __call__(self) -> T:
        value = self._make()
        self._make = lambda: value
        return value
