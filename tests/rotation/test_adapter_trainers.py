"""`protect_adapter` under transformers' Trainer, TRL, and several processes."""

import os
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.testing import assert_close

from tests.pages import ROOT
from tests.rotation.cases import TEXTS, language_model, letter_tokenizer, with_lora
from tests.rotation.test_adapter import adapter_of, fit
from warpedit import WarpeditError, forgetting_report, protect_adapter, sample_inputs

OLD = [{"input_ids": ids} for ids in TEXTS[0]["input_ids"].split(2)]
# Nothing predicts the first token. Some versions of the Trainer would count its label in the mean all the same.
ROWS = [{"input_ids": ids, "labels": ids.index_fill(0, torch.tensor(0), -100)} for ids in TEXTS[1]["input_ids"]]
SETTINGS = {"max_steps": 4, "learning_rate": 0.01, "per_device_train_batch_size": 6, "save_strategy": "no"}
SETTINGS |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "bf16": False}


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps one precision for the whole process."""
    environment = dict(os.environ)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)


def trainer_for(folder, kind="llama", **settings):
    model = with_lora(language_model(kind), task_type="CAUSAL_LM")
    arguments = transformers.TrainingArguments(folder, **(SETTINGS | settings))
    guard = protect_adapter(model, OLD, strength=5)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=OLD_ROWS, callbacks=[guard])


OLD_ROWS = [{"input_ids": ids, "labels": ids} for ids in TEXTS[0]["input_ids"]]


def trained(folder, kind="llama", resume=None, **settings):
    trainer = trainer_for(folder, kind, **settings)
    trainer.train(resume)
    return adapter_of(trainer.model)


@pytest.mark.parametrize("parts", [1, 3])
def test_the_callback_takes_the_steps_of_ones_own_loop_with_any_accumulation(parts, tmp_path):
    model = with_lora(language_model("llama"))
    fit(model, protect_adapter(model, OLD, strength=5), steps=4, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    settings = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 6 // parts, "gradient_accumulation_steps": parts}
    assert_close(trained(tmp_path, **settings), adapter_of(model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing_even_with_dropout(reentrant, tmp_path):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_close(trained(tmp_path, "gpt2", **settings), trained(tmp_path, "gpt2"))


def test_resuming_is_exact_and_checkpoints_are_plain_adapters(tmp_path):
    expected = trained(tmp_path, "gpt2", save_strategy="steps", save_steps=2)
    assert_close(trained(tmp_path, "gpt2", resume=str(tmp_path / "checkpoint-2")), expected, rtol=0, atol=0)
    loaded = peft.PeftModel.from_pretrained(language_model("gpt2"), tmp_path / "checkpoint-4")
    assert_close(adapter_of(loaded), expected, rtol=0, atol=0)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "first"}
    trainer = trainer_for(tmp_path, **steps, **best)
    trainer.compute_metrics = lambda _: {"first": -trainer.state.global_step}
    trainer.train()
    first = peft.PeftModel.from_pretrained(language_model("llama"), tmp_path / "checkpoint-1")
    assert_close(adapter_of(trainer.model), adapter_of(first), rtol=0, atol=0)


def test_a_guard_of_another_model_is_refused(tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.add_callback(protect_adapter(with_lora(language_model("llama")), OLD))
    with pytest.raises(WarpeditError, match="another model"):
        trainer.train()


def test_trl_trains_chats_in_bf16_and_the_guard_holds(tmp_path):
    trl = pytest.importorskip("trl")
    import datasets

    tokenizer = letter_tokenizer(chat=True)
    chat = [{"role": "user", "content": "Colour?"}, {"role": "assistant", "content": "Teal."}]
    data = datasets.Dataset.from_list([{"messages": chat}] * 6)
    drift = []
    for strength in (0, 100):
        model = with_lora(language_model("llama", len(tokenizer)), task_type="CAUSAL_LM")
        old = sample_inputs(model, 4, 12, tokenizer=tokenizer)
        guard = protect_adapter(model, old, strength=strength)
        arguments = trl.SFTConfig(tmp_path, **(SETTINGS | {"bf16": True, "max_steps": 10, "logging_steps": 1}))
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[guard])
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert losses[-1] < losses[0]
        drift.append(forgetting_report(model, old)["kl"])
    assert drift[1] < drift[0] / 2


def test_two_processes_give_the_result_of_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.rotation.adapter_processes", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    alone = safetensors.torch.load_file(tmp_path / "alone")
    assert all(weight.abs().max() > 1e-3 for weight in alone.values())
    for way in ("ddp", "protected-then-sharded", "sharded-then-protected"):
        for rank in range(2):
            assert_close(safetensors.torch.load_file(tmp_path / f"{way}-{rank}"), alone, rtol=1e-4, atol=1e-5)
    assert torch.equal(*(safetensors.torch.load_file(tmp_path / f"own-inputs-{rank}")["all"] for rank in range(2)))
