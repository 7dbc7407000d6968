"""What `protect_adapter` adds to a LoRA step on distilgpt2, and the memory that it would add to a 7B model.

python -m recipes.measure.forgetting.step_cost

The two take turns, and the time is the median ratio of a round. Memory is the peak of all live tensors in a step,
with the model, the optimizer's state, the bases and the kept answers. The guard's loss is differentiated apart, as
it is under a Trainer.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, LlamaConfig

from recipes.measure.forgetting import methods
from recipes.measure.forgetting.language import Language
from recipes.measure.forgetting.task import CPU, Task
from warpedit import protect_adapter, sample_inputs
from warpedit.finetuning.training import mixed_precision
from warpedit.rotation.anchor import KEPT_CLASSES
from warpedit.rotation.calibration import PASS_BYTES, basis_bytes, default_directions
from warpedit.rotation.lora import trainable_factors

LENGTH = 64
OLD_TOKENS = 128 * 64  # as in the sweep


class Loop:
    def __init__(self, tuning: methods.Tuning, extra_bytes: int = 0) -> None:
        self.tuning = tuning
        self.extra_bytes = extra_bytes
        weights = [weight for weight in tuning.model.eval().parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def step(self, ids: Tensor) -> None:
        with mixed_precision(CPU):
            if self.tuning.penalty is not None:
                self.tuning.penalty().backward()
            self.tuning.model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, ids: Tensor, clock: Callable[[], float]) -> float:
        start = clock()
        self.step(ids)
        return clock() - start

    def peak_bytes(self, ids: Tensor) -> int:
        model = self.tuning.model
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        held = self.extra_bytes + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *moments))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            self.step(ids)
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
        return held + int(changes.cumsum(0).max())


def compare(task: Task, tokens: int, rounds: int) -> dict[str, Any]:
    plain = Loop(methods.lora(task))
    model = methods.lora(task).model
    with mixed_precision(CPU):
        guard = protect_adapter(model, sample_inputs(model, count=8))  # how many it has does not change a step's cost
    protected = Loop(methods.Tuning(model, guard.loss), guard_bytes(model))
    # With one thread, CPU time is the wall time of an idle machine, whatever else is running.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    ids = torch.randint(task.base.config.vocab_size, (tokens // LENGTH, LENGTH))
    for loop in (plain, protected):
        loop.step(ids[:1])  # makes the optimizer's state
    peaks = [loop.peak_bytes(ids) for loop in (plain, protected)]  # also the warm-up
    ratios = [protected.seconds(ids, clock) / plain.seconds(ids, clock) for _ in range(rounds)]
    return {
        "tokens": tokens,
        "time_ratio": round(statistics.median(ratios), 3),
        "time_ratio_range": [round(min(ratios), 2), round(max(ratios), 2)],
        "lora_peak_mb": round(peaks[0] / 1e6),
        "protected_peak_mb": round(peaks[1] / 1e6),
        "memory_ratio": round(peaks[1] / peaks[0], 3),
    }


def guard_bytes(model: Any) -> int:
    """What a guard holds throughout training: the bases, and a class and a probability for each kept answer."""
    layers = trainable_factors(model)
    directions = default_directions(layers)
    return sum(basis_bytes(layer, directions) for layer in layers) + 8 * OLD_TOKENS * KEPT_CLASSES


def seven_billion() -> dict[str, Any]:
    """By arithmetic on Llama 2 7B's shapes, with LoRA on every matrix. No weight is allocated."""
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=methods.RANK, target_modules="all-linear"))
    adapter = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    return {
        "parameters": sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
        "directions": default_directions(trainable_factors(model)),
        "training_gb": round((guard_bytes(model) + adapter) / 1e9, 2),  # a step keeps one copy of the adapter
        "set_up_gb": round((guard_bytes(model) + PASS_BYTES) / 1e9, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024], help=f"multiples of {LENGTH}")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    distilgpt2 = Language(data=Path(), cache=Path())  # it reads neither
    for size in options.tokens:
        print(json.dumps(compare(distilgpt2, size, options.rounds)))
    print(json.dumps(seven_billion()))
