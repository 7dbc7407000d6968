"""What protection costs in one AdamW step on distilgpt2's last three blocks, beside full tuning and LoRA.

python -m recipes.measure.forgetting.step_speed

The methods take turns, and each time is the median of its ratios to the unprotected step of the same round.
Memory is the peak of all live tensors in a step, the model and the optimizer's state included.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from warpedit import protect, rotate_model, sample_inputs

LENGTH = 64


def contenders(stock: Any, blocks: list[str]) -> dict[str, Any]:
    """The same weight matrices, trained in three ways."""
    inside = [(name, weight) for block in blocks for name, weight in stock.get_submodule(block).named_parameters(block)]
    layers = [name.removesuffix(".weight") for name, weight in inside if weight.ndim == 2]
    full, warp, lora = (copy.deepcopy(stock).requires_grad_(False) for _ in range(3))
    for name in layers:
        full.get_submodule(name).weight.requires_grad_(True)
    old = sample_inputs(stock, count=8, length=LENGTH)  # what a mask holds does not change its cost
    protect(rotate_model(warp, layers, old), old)
    lora = get_peft_model(lora, LoraConfig(r=16, target_modules=layers, fan_in_fan_out=True))
    return {"full": full, "warp": warp, "lora": lora}


class Loop:
    def __init__(self, model: Any, fused: bool) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=fused)

    def step(self, ids: torch.Tensor) -> None:
        self.model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, ids: torch.Tensor, clock: Callable[[], float]) -> float:
        start = clock()
        self.step(ids)
        return clock() - start

    def peak_bytes(self, ids: torch.Tensor) -> int:
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        held = sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.model.buffers(), *moments))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            self.step(ids)
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        return held + int(changes.cumsum(0).max())


def compare(models: dict[str, Any], sizes: list[int], rounds: int, fused: bool = True) -> list[dict[str, Any]]:
    loops = {name: Loop(model, fused) for name, model in models.items()}
    # With one thread, CPU time is the wall time of an idle machine, whatever else is running.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    rows = []
    for loop in loops.values():
        loop.step(torch.zeros(1, 2, dtype=torch.long))  # makes the optimizer's state
    for tokens in sizes:
        ids = torch.randint(models["full"].config.vocab_size, (tokens // LENGTH, LENGTH))
        peaks = {name: loop.peak_bytes(ids) for name, loop in loops.items()}  # also the warm-up
        times = [{name: loop.seconds(ids, clock) for name, loop in loops.items()} for _ in range(rounds)]
        for name in loops:
            ratios = [one[name] / one["full"] for one in times]
            row = {"tokens": tokens, "method": name, "seconds": round(statistics.median(one[name] for one in times), 2)}
            row |= {"ratio": round(statistics.median(ratios), 3), "range": [round(f(ratios), 2) for f in (min, max)]}
            rows.append(row | {"peak_mb": round(peaks[name] / 1e6)})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[192, 1024], help=f"multiples of {LENGTH}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--unfused", action="store_true", help="torch's default AdamW, not transformers.Trainer's")
    options = parser.parse_args()
    distilgpt2 = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    models = contenders(distilgpt2, [f"transformer.h.{block}" for block in (3, 4, 5)])
    for result in compare(models, options.tokens, options.rounds, not options.unfused):
        print(json.dumps(result))
