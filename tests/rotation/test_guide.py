"""The guide to fine-tuning, run as it is written on tiny language models."""

import json
from pathlib import Path

import peft
import pytest
import transformers

from tests.pages import ROOT, run_page
from tests.rotation.cases import saved_model
from warpedit.finetuning import finetune


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_the_guide_runs_and_each_way_of_training_learns(tmp_path, monkeypatch, cli, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finetune, "_WRITTEN_TOKENS", 6)
    Path("recipes").mkdir()
    first, second, third, *_ = (ROOT / "recipes" / "facts.jsonl").read_text(encoding="utf-8").splitlines(keepends=True)
    Path("recipes/facts.jsonl").write_text(first + second)
    Path("more.jsonl").write_text(third)
    Path("prompts.txt").write_text("Who wrote Hamlet?\n")
    Path("new.txt").write_text("Now the new words come, and come again. " * 40)
    smaller = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": saved_model("llama", "instruct", chat=True, positions=512),
        "distilbert/distilgpt2": saved_model("gpt2", "stock"),
        " --out ": " --epochs 2 --out ",
        "sample_inputs(model,": "sample_inputs(model, count=20,",
    }
    printed, names = run_page("docs/guides/finetune.md", cli, capsys, smaller)
    assert "'changed':" in printed
    assert len(json.loads(Path("both/report.json").read_text())["data"]) == 2

    ids = names["texts"][0]["input_ids"][None]
    load = transformers.AutoModelForCausalLM.from_pretrained
    for model in (peft.PeftModel.from_pretrained(load("stock"), "adapter"), load("tuned")):
        assert model(ids, labels=ids).loss < load("stock")(ids, labels=ids).loss - 0.005
