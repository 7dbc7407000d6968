"""The guide to fine-tuning, run as it is written on a tiny language model."""

import re
from pathlib import Path

import pytest
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch.testing import assert_close

from tests.rotation.cases import language_model
from warpedit import rotation_summary

ROOT = Path(__file__).parents[2]
PLAY = "Now the new words come, and come again. " * 300


def saved_model(kind, folder):
    vocabulary = {letter: index for index, letter in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    language_model(kind, len(vocabulary)).save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_the_guide_goes_from_a_stock_model_to_a_protected_fine_tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new.txt").write_text(PLAY[:3000])
    page = (ROOT / "docs" / "guides" / "finetune.md").read_text(encoding="utf-8")
    page = page.replace("distilbert/distilgpt2", saved_model("gpt2", "stock"))
    first, second = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    added = [line for line in first.splitlines() if re.search(r"warpedit|\bold|protect|rotat", line)]
    assert [line[-3:] for line in added] == ["# 1", "# 2", "# 3"]
    names = {}
    exec(first + second, names)
    ids, load = names["texts"][0]["input_ids"][None], transformers.AutoModelForCausalLM.from_pretrained
    losses = [model(ids, labels=ids).loss for model in (load("stock"), load("tuned"), load("plain"), names["later"])]
    assert losses[1] < losses[0] - 0.01
    assert_close(losses[2:], [losses[1]] * 2)
    assert rotation_summary(names["later"]).frozen_share >= 0.1
