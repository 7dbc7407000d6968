"""A program that uses only what the first release had, and passes there. It is never changed."""

import contextlib
import io
import json

import torch

import warpedit
from tests.builders import BASE, photo, photos, write_folders
from warpedit.cli import main


def command(*arguments):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.suppress(SystemExit):
        main([*map(str, arguments), "--json"])
    return json.loads(out.getvalue())


def run(model, folder):
    base, work = write_folders(folder / "base", photos(BASE, 6)), folder / "work"
    held_out = write_folders(folder / "held-out", photos(BASE, 5, first=20))
    assert command("init", work, "--model", model, "--base", base, "--head", "whitened", "--seed", 3)["classes"] == 3
    new = write_folders(folder / "new", photos(["mug"]))
    report = command("add", work, new, "--check", held_out, "--max-drop", 10)
    assert (report["session"], report["classes"][0]["added"], report["forgetting"]["count"]) == (1, 5, 15)
    assert 0 < report["frozen_share"] < 1
    assert command("calibrate", work, held_out, "--reject-rate", 0)["count"] == 15
    assert command("rename", work, "#3", "cup")["action"] == "rename"
    assert [one["label"] for one in command("predict", work, new, "--top", 2)] == ["cup"] * 5
    assert command("export", work, folder / "out", "--format", "stock")["format"] == "stock"

    editor = warpedit.Editor.load(work)
    assert editor.add({"nut": [photo("nut", index) for index in range(5)]}, dry_run=True)["session"] is None
    assert editor.remove("bread") is None
    editor.rollback(1)
    editor.save(work)
    assert editor.classes()[-1] == {"id": 3, "name": "mug", "session": 1, "examples": 5}
    assert editor.evaluate(held_out)["per_class"] == dict.fromkeys(BASE, 1.0)
    (answer,) = editor.predict(images=[photo("mug", 50)], top=2)
    assert (answer["input"], answer["label"], answer["top"][0]["id"]) == ("image 0", "mug", 3)
    assert [entry["session"] for entry in command("log", work)] == list(range(6))
    assert len(warpedit.Editor.create(folder / "out").classes()) == 4

    network, inputs = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Linear(12, 8)), torch.eye(6).repeat(5, 1)
    inputs, labels = inputs + 0.05 * torch.randn(30, 6), torch.arange(30) % 6
    trainer, before = warpedit.SessionTrainer(network, layers=["1"], steps=3), network[1].weight.clone()
    trainer.fit_base([(inputs[labels < 4], labels[labels < 4])])
    assert len(trainer.fit_session([(inputs[labels > 3], labels[labels > 3])])) == 3
    assert not network[1].weight.equal(before)
    assert trainer.logits(inputs).argmax(1).equal(labels)
    warpedit.protect(warpedit.rotate_model(network, ["1"], [inputs], rank="full"), [(inputs, labels)], 0.25)
    assert warpedit.rotation_summary(network).frozen_share == 0.25
    assert list(warpedit.fold_model(network).state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
