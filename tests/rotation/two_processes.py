"""Run by test_training_code.py: one process alone, then two on loopback. Each writes the state that it ends in."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from warpedit import WarpeditError, fold_model, load_rotation, protect, rotate_model, save_rotation

FOLDER = Path(sys.argv[1])
torch.manual_seed(0)
OLD, NEW = ([(torch.randn(8, 6).double(), torch.randint(4, (8,))) for _ in range(3)] for _ in range(2))


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 8), nn.Tanh(), nn.Linear(8, 4)).double()


def protected(model, old):
    protect(rotate_model(model, ["0", "2"], old, rank=4), old, 0.2)
    return model


def train(model, rows):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for inputs, labels in NEW:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()


def write(model, name):
    state = {key: value.abs() if key.endswith(".U") else value for key, value in model.state_dict().items()}
    safetensors.torch.save_file(state, FOLDER / name)


def work(rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    accelerator = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(minutes=5))])
    assert accelerator.num_processes == 2
    shard, rows = OLD[rank::2], slice(rank, None, 2)  # two batches and one
    for order in ("rotated-then-wrapped", "wrapped-then-rotated"):
        early = order.startswith("rotated")
        model = accelerator.prepare(protected(network(), shard)) if early else accelerator.prepare(network())
        train(model if early else protected(model, shard), rows)
        write(model.module, f"{order}-{rank}")

    save_rotation(model, FOLDER / "edit")
    torch.testing.assert_close(load_rotation(network(), FOLDER / "edit").state_dict(), model.module.state_dict())
    train(fold_model(model), rows)
    first, second = accelerator.gather(model.module[4].weight.detach()[None])
    assert torch.equal(first, second)

    with pytest.raises(WarpeditError, match="loader of process 1 is empty"):
        protected(network(), OLD[:1][rank::2])
    with pytest.raises(WarpeditError, match="different layers"):
        rotate_model(network(), str(2 * rank), shard)
    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(WarpeditError, match="FSDP"):
        protected(fully_shard(network(), mesh=mesh), shard)
    with pytest.raises(WarpeditError, match="FSDP"):
        train(fully_shard(protected(network(), shard), mesh=mesh), rows)
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torch.multiprocessing.start_processes(work, (free_port,), nprocs=2, start_method="fork")  # imports once
    alone = protected(network(), OLD)
    train(alone, slice(None))
    write(alone, "alone")
