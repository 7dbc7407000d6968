"""The forgetting benchmark, on tiny models and made-up data."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recipes.measure.forgetting import answers, language, report, step_cost
from recipes.measure.forgetting.groceries import Groceries
from recipes.measure.forgetting.methods import METHODS
from recipes.measure.forgetting.sweep import RUNS, sweep
from recipes.measure.forgetting.task import SPLITS
from tests.builders import photo, tiny_timm
from tests.rotation.cases import saved_model
from warpedit.finetuning.finetune import Settings, finetune


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


@pytest.fixture
def task(tmp_path):
    """Makes a task of a few short steps."""
    write(tmp_path / "shakespeare" / "input.txt", "Now the new words come, and come again. " * 30)
    for split in SPLITS:
        write(tmp_path / "wikitext2" / f"{split}.txt", f"THE {split.upper()} ARTICLE; " * 9)
    keys = ("prompt", "rephrase_prompt", "locality_prompt")
    records = [{key: f"{key[0]}{number} is" for key in keys} | {"target_new": ""} for number in range(20)]
    write(tmp_path / "counterfact" / "facts.json", json.dumps(records))

    def make(kind, model="gpt2", **settings):
        made = kind(tmp_path, tmp_path / "cache")
        checkpoint = saved_model(model, tmp_path / "model", chat=kind is language.Chat, positions=512)
        vars(made).update(
            {"checkpoint": checkpoint, "steps": 4, "samples": 16, "length": 8, "scored_texts": 4} | settings
        )
        return made

    return make


def test_every_method_learns_and_forgets_and_a_sweep_resumes(task, tmp_path):
    log = tmp_path / "runs.jsonl"
    runs = [f"{method} 1e-2" + " 1" * (method in ("replay", "anchor", "protect_adapter")) for method in METHODS]
    for _ in range(2):
        sweep("style", task(language.Style), runs, log)
    base, *trained = report.read(log)["style"]
    assert len(trained) == len(METHODS)
    assert all(run["test"]["loss"] < base["test"]["loss"] and run["test"]["kl"] > 1e-6 for run in trained)
    assert f"{trained[0]['test']['loss']:.3f}" in report.table([base, *trained])
    report.plot(report.read(log), tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size
    assert {run.split()[0] for some in RUNS.values() for run in some} <= METHODS.keys()


def test_no_scored_prompt_is_protected(task, tmp_path):
    facts = task(language.FactsWithPrompts, facts=4, facts_per_step=2)
    sweep("facts", facts, ["protect_adapter 3e-2 1"], tmp_path / "runs.jsonl")
    base, trained = report.read(tmp_path / "runs.jsonl")["facts"]
    assert base["test"]["kept"] == 1
    assert trained["test"]["kl"] > 1e-6
    protected = [facts.tokenizer.decode(ids) for batch in facts.old for ids in batch["input_ids"]]
    lookalikes = {f"l{number} is" for number in range(20)}
    held = {prompt for prompt in lookalikes if any(text.startswith(prompt) for text in protected)}
    assert len(held) == 20 - 4 - 4  # all but those of the two splits
    assert held.isdisjoint(record["locality_prompt"] for record in facts.taught)


def test_chat_is_taught_as_finetune_teaches_it(task, tmp_path, monkeypatch):
    monkeypatch.setattr(language.Chat, "settings", Settings(3, 2, 1e-2, 1, samples=2))
    chat = task(language.Chat, "llama", answer_length=2)
    assert len(chat.taught) == 24
    chat.taught = chat.taught[:2]
    sweep("chat", chat, ["protect_adapter 1e-2 1"], tmp_path / "runs.jsonl")
    assert [run["test"]["kl"] > 1e-6 for run in report.read(tmp_path / "runs.jsonl")["chat"]] == [False, True]


def test_answers_are_compared_with_and_without_the_adapter(tmp_path):
    facts = [{"prompt": "Zorb is?", "answer": "red"}]
    write(tmp_path / "facts.jsonl", json.dumps(facts[0]))
    model = saved_model("llama", tmp_path / "model", chat=True)
    finetune(str(model), tmp_path / "facts.jsonl", tmp_path / "adapter", epochs=3, learning_rate=0.1, strength=0)
    found = answers.compare(tmp_path / "adapter", facts, ["Zorb is?", "Why?"], length=4)
    assert found["unchanged"] + len(found["changed"]) == 2
    assert found["changed"][0]["before"] != found["changed"][0]["after"]
    assert set(language.ordinary_questions("valid")).isdisjoint(language.ordinary_questions("test"))


def test_groceries_move_both_heads(tmp_path):
    def row(label, number):
        photo(f"kind {(label + number) % 5}", number).save(file := io.BytesIO(), "PNG")
        return {"image": {"bytes": file.getvalue()}, "label": label}

    for name in ("grocery/train", "grocery/test", "flickr1k/test"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        rows = [row(label, number) for label in range(3) for number in range(4)]
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    groceries = Groceries(tmp_path, tmp_path / "cache")
    vars(groceries).update(steps=4, size=32, shots=2, scored_per_class=2, photos_per_step=4, old_photos=4)
    groceries.whole = tiny_timm().eval().requires_grad_(False)
    groceries.whole.fc.weight.normal_()
    sweep("groceries", groceries, ["replay 1e-2 1", "protect_adapter 1e-2 1"], tmp_path / "runs.jsonl")
    base, *trained = report.read(tmp_path / "runs.jsonl")["groceries"]
    for run in trained:
        assert run["valid"]["loss"] != pytest.approx(base["valid"]["loss"], rel=1e-3)
        assert run["test"]["kl"] > 0


def test_a_method_is_chosen_on_the_valid_split_among_runs_that_learn_as_well_as_lora():
    found = [("lora", 4.0, 0.9), ("lora", 4.3, 0.1), ("anchor", 3.9, 0.3), ("anchor", 4.01, 0.2), ("corda", 4.1, 0.1)]
    runs = [{"method": method, "valid": {"loss": loss, "kl": kl}} for method, loss, kl in found]
    assert report.chosen(runs) == {"lora": runs[0], "anchor": runs[3]}


def test_the_cost_counts_what_the_guard_holds(task):
    found = step_cost.compare(task(language.Style), tokens=64, rounds=1)
    assert found["protected_peak_mb"] >= found["lora_peak_mb"] + 16  # the kept answers alone


def test_a_7b_model_needs_less_than_2_gb_more():
    found = step_cost.seven_billion()
    assert found["parameters"] > 6.7e9
    assert 1 < found["training_gb"] <= found["set_up_gb"] < 2
