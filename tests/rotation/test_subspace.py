import pytest
import torch

from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import View

VIEWS = [View((12, 6)), View((6, 12), transposed=True), View((12, 4, 3, 2), 2), View((12, 6, 1, 1)), View((12, 1, 5))]


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("rank", [None, 3, "full"])
@pytest.mark.parametrize("rotate_outputs", [False, True])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_free_part_is_the_change_less_its_frozen_coordinates(view, rank, rotate_outputs, channels_last):
    U, V = (torch.linalg.qr(torch.randn(view.groups, size, size)).Q for size in (view.d, view.out))
    U = None if rank is None else U[..., : view.d if rank == "full" else rank]
    space = Subspace(view, U, V if rotate_outputs else None, torch.device("cpu"))
    space.mask = torch.rand(space.mask.shape) < 0.5
    change = torch.randn(view.shape)
    if channels_last:
        change = change.movedim(1, -1).contiguous().movedim(-1, 1)
    expected = change - view.weight(space.matrix(space.coordinates(view.matrix(change)) * space.mask))
    free = space.free_part(change)
    torch.testing.assert_close(free, expected)
    assert space.coordinates(view.matrix(free))[space.mask].abs().max() < 1e-5


@pytest.mark.parametrize("view", VIEWS, ids=str)
@pytest.mark.parametrize("used", [[], [1, 3]])
def test_trimming_unused_columns_leaves_the_free_part_alone(view, used):
    U = torch.linalg.qr(torch.randn(view.groups, view.d, view.d)).Q
    space = Subspace(view, U, None, torch.device("cpu"))
    space.mask[-1, ::2, used] = True
    change, trimmed = torch.randn(view.shape), space.trimmed()
    assert trimmed.rank == (len(used) or view.d)
    torch.testing.assert_close(trimmed.free_part(change.clone()), space.free_part(change.clone()))
