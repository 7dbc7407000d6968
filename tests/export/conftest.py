import resource
from contextlib import contextmanager

import pytest


@pytest.fixture
def full_disk():
    """`with full_disk(room):` makes a write fail once its file has `room` bytes."""

    @contextmanager
    def limited(room):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
