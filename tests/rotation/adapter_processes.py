"""Run by test_adapter_trainers.py: two processes on loopback, then one alone. Each writes the adapter it ends with."""

import os
import socket
import sys
from datetime import timedelta
from pathlib import Path

import safetensors.torch
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.rotation.cases import TEXTS, language_model, with_lora
from warpedit import protect_adapter
from warpedit.rotation.processes import whole

FOLDER = Path(sys.argv[1])
OLD = [{"input_ids": ids} for ids in TEXTS[0]["input_ids"].split(2)]


def network():
    return with_lora(language_model("llama").double())


def train(model, guard, rows):
    ids = TEXTS[1]["input_ids"][rows]
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-5)
    for _ in range(3):
        optimizer.zero_grad()
        (model(input_ids=ids, labels=ids).loss + guard.loss()).backward()
        optimizer.step()
    weights = {name.removeprefix("module."): weight for name, weight in model.named_parameters() if "lora_" in name}
    return {name: whole(weight.detach()) for name, weight in weights.items()}


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model.get_base_model().model.layers:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def check_sharded(model):
    for weight in model.parameters():
        assert isinstance(weight, DTensor)
        assert 2 * weight.to_local().numel() == weight.numel()


def work(rank, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    accelerator = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs("gloo", timeout=timedelta(minutes=5))])
    assert accelerator.num_processes == 2
    rows = slice(rank, None, 2)

    model = network()
    guard = protect_adapter(model, OLD)
    safetensors.torch.save_file(train(accelerator.prepare(model), guard, rows), FOLDER / f"ddp-{rank}")

    model = accelerator.prepare(network())
    weights = train(model, protect_adapter(model, OLD[rows]), rows)  # two batches and one
    flat = torch.cat([weight.flatten() for weight in weights.values()])
    safetensors.torch.save_file({"all": flat}, FOLDER / f"own-inputs-{rank}")

    model = network()
    guard = protect_adapter(model, OLD)
    shard(model)
    safetensors.torch.save_file(train(model, guard, rows), FOLDER / f"protected-then-sharded-{rank}")
    check_sharded(model)

    model = network()
    shard(model)
    safetensors.torch.save_file(
        train(model, protect_adapter(model, OLD), rows), FOLDER / f"sharded-then-protected-{rank}"
    )
    check_sharded(model)
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torch.multiprocessing.start_processes(work, (free_port,), nprocs=2, start_method="fork")  # imports once
    alone = network()
    safetensors.torch.save_file(train(alone, protect_adapter(alone, OLD), slice(None)), FOLDER / "alone")
