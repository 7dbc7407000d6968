"""`warpedit finetune`, on tiny language models."""

import json
from pathlib import Path

import peft
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.rotation.cases import language_model, letter_tokenizer, saved_model
from warpedit import WarpeditError
from warpedit.finetuning import finetune
from warpedit.finetuning.examples import read_examples
from warpedit.finetuning.packing import packed, packer
from warpedit.finetuning.training import predictions, shuffled_steps, token_loss
from warpedit.rotation.texts import Tokens, as_example, collate, encode

FIRST = [{"prompt": "Zorb is?", "answer": "red"}, {"prompt": "Quax is?", "answer": "blue"}]
SECOND = [{"prompt": "Who is Yil?", "answer": "Max"}]
CHAT = [{"role": "user", "content": "Year?"}, {"role": "assistant", "content": "1927"}]


def written(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return name


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(finetune, "_WRITTEN_TOKENS", 6)
    saved_model("llama", "model", chat=True)
    written("first.jsonl", FIRST)


def loss_of(adapter, rows):
    """With stock PEFT."""
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    model = model if adapter is None else peft.PeftModel.from_pretrained(model, adapter)
    return model(**collate([encode(letter_tokenizer(chat=True), as_example(row)) for row in rows])).loss.item()


def test_the_report_is_true_of_the_adapter_that_stock_peft_loads(cli):
    report = cli("finetune", "model", "first.jsonl", "--out", "deep/adapter", "--epochs", 15, "--json").json
    assert report["learned"]["before"]["loss"] == pytest.approx(loss_of(None, FIRST), abs=1e-4)
    assert report["learned"]["after"]["loss"] == pytest.approx(loss_of("deep/adapter", FIRST), abs=1e-4)
    assert report["learned"]["after"]["loss"] < report["learned"]["before"]["loss"] - 0.1
    assert json.loads(Path("deep/adapter/report.json").read_text()) | {"out": "deep/adapter"} == report
    assert [path.name for path in Path("deep").iterdir()] == ["adapter"]

    options = ("--epochs", 15, "--strength", 0, "--json")
    assert cli("finetune", "model", "first.jsonl", "--out", "free", *options).json["kl"] > report["kl"]


def test_past_max_kl_it_fails_and_keeps_each_adapter_aside(cli):
    for name in ("out-rejected", "out-rejected-2"):
        outcome = cli("finetune", "model", "first.jsonl", "--out", "out", "--epochs", 3, "--max-kl", 1e-9)
        assert outcome.code == 1
        assert "--max-kl" in outcome.err
        assert name in outcome.err
        assert "recalled word for word" in outcome.out
        assert loss_of(name, FIRST) < loss_of(None, FIRST)
    assert not Path("out").exists()


def test_going_on_protects_what_the_earlier_adapter_was_taught(cli):
    written("second.jsonl", SECOND)
    assert cli("finetune", "model", "first.jsonl", "--out", "one", "--epochs", 20).code == 0
    options = ("--adapter", "one", "--epochs", 12, "--strength", 100, "--json")
    command = ("finetune", "model", "second.jsonl", *options, "--out")
    report = cli(*command, "both").json
    assert [entry["path"] for entry in report["data"]] == ["../first.jsonl", "../second.jsonl"]
    assert loss_of("both", SECOND) < loss_of("one", SECOND) - 0.005
    Path("one/report.json").rename("report.json")  # without it, nothing says what the adapter was taught
    assert "does not say what it was taught" in cli(*command, "blind").err
    Path("report.json").rename("one/report.json")
    forgotten = {name: loss_of(name, FIRST) - loss_of("one", FIRST) for name in ("both", "blind")}
    assert forgotten["both"] < forgotten["blind"] / 2

    Path("first.jsonl").rename("moved.jsonl")
    refused = cli(*command, "again")
    assert refused.code == 1
    assert "first.jsonl" in refused.err
    assert cli(*command, "again", "--keep", "moved.jsonl", "--epochs", 1).code == 0


@pytest.mark.parametrize("options", [[], ["--four-bit"]], ids=["float", "4-bit"])
def test_a_base_model_learns_prose_and_keeps_prompts(options, cli):
    if options:
        pytest.importorskip("bitsandbytes")
    letter_tokenizer().save_pretrained("base")
    config = language_model("llama", 257, 128).config
    config.update({"hidden_size": 64, "intermediate_size": 64, "head_dim": 32})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    Path("play.txt").write_text("Now the new words come. " * 12)
    Path("keep.txt").write_text("One\n\nTwo\n")
    command = ("finetune", "base", "play.txt", "--out", "out", "--keep", "keep.txt", "--epochs", 6, "--json")
    learned = cli(*command, *options).json["learned"]
    assert learned["after"]["loss"] < learned["before"]["loss"] - 0.02


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        ([], [FIRST[0], {"prompt": "No answer"}], "data.jsonl line 2: An example has no answer"),
        ([], [FIRST[0], {"prompt": "x" * 200, "answer": "y"}], "data.jsonl line 2: It has 209 tokens"),
        (["--keep", "first.jsonl"], FIRST[1:], "first.jsonl line 2"),
        (["--adapter", "model"], FIRST, "no adapter_config.json"),
        (["--adapter", "model", "--rank", 4], FIRST, "Leave --rank out"),
        (["--max-kl", "nan"], FIRST, "--max-kl is nan"),
        (["--epochs", 0], FIRST, "--epochs is 0"),
        (["--out", "model"], FIRST, "not an empty folder"),
    ],
)
def test_bad_input_is_an_error_that_writes_nothing(arguments, rows, message, cli):
    outcome = cli("finetune", "model", written("data.jsonl", rows), "--out", "out", *arguments)
    assert outcome.code == 1
    assert message in outcome.err
    assert {path.name for path in Path().iterdir()} == {"model", "first.jsonl", "data.jsonl"}


def test_a_model_that_writes_no_text_is_refused(cli):
    letter_tokenizer().save_pretrained("encoder")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=257, initializer_range=0.5, **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("encoder")
    assert "not trained as a causal" in cli("finetune", "encoder", "first.jsonl", "--out", "out").err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"prompt": "Year?", "completion": 1927}\n\n'),
        ("a.json", json.dumps([{"messages": CHAT}], indent=1)),
        ("a.json", '{"instruction": "Year?", "input": "", "output": "1927"}'),
        ("a.csv", 'Question,Answer\r\n"Year?",1927\r\n'),
        ("a.tsv", "prompt\tresponse\nYear?\t1927\n"),
        ("a.parquet", None),
    ],
)
def test_each_kind_of_file_gives_the_same_chat(name, content):
    if content is None:
        pq.write_table(pa.Table.from_pylist([{"messages": CHAT}]), name)
    else:
        Path(name).write_text(content, encoding="utf-8", newline="")
    assert [example.content for example in read_examples(Path(name))] == [CHAT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": }', "a.jsonl line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": " "}\n{"x": "y"}', r"(?s)2 row.*line 2.*line 3"),
        ("a.jsonl", b'{"messages": [{"role": "tool", "content": "a"}]}', 'line 1: A message.*"role"'),
        ("a.json", b'[\n"a",\n]', "a.json line [23] is not valid JSON"),
        ("a.csv", b"prompt,answer\na,b\nc,d,e\n", "a.csv line 3 has 3 cells"),
        ("a.csv", b"prompt,answer\n", "holds no example"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.parquet", b"no", "cannot be read as Parquet"),
        ("a.pdf", b"a", "no known kind"),
    ],
)
def test_bad_rows_are_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(WarpeditError, match=message):
        read_examples(Path(name))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(
    "texts",
    [
        [Tokens.of([1, 2, 3, 4], [5, 6]), Tokens.of([1, 2, 3], [7]), Tokens.of([1, 2, 3, 8, 9], [4])],
        [Tokens([1, 2, 3], [1, 2, 3]), Tokens([1, 2], [1, 2])],
        [Tokens.of([1, 2], [3]), Tokens.of([1, 2], [3, 4])],
    ],
    ids=["shared opening", "all counted", "same prompt"],
)
def test_a_packed_row_gives_the_answers_and_gradients_of_its_texts(kind, texts):
    model = language_model(kind)
    batch = collate(texts)
    row = packer(model)(batch)
    assert row["input_ids"].numel() < batch["input_ids"].numel()
    assert_close(predictions(model, row)[:2], predictions(model, batch)[:2])
    assert_close(*(torch.autograd.grad(token_loss(model, one), list(model.parameters())) for one in (row, batch)))


@pytest.mark.parametrize(("kind", "options"), [("mamba", {}), ("bloom", {}), ("mistral", {"sliding_window": 16})])
def test_a_model_that_does_not_follow_the_mask_is_not_packed(kind, options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=30, intermediate_size=16, **sizes, **options)
    assert packer(transformers.AutoModelForCausalLM.from_config(config)) is not packed


def test_every_example_is_seen_equally_often():
    texts = [Tokens([number] * (2 + number % 5), []) for number in range(24)]
    steps = shuffled_steps(texts, 4, 18, seed=0)
    assert sorted(text.ids[0] for step in steps for text in step) == sorted(list(range(24)) * 3)
