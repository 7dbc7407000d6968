"""Runs the code in the README and the guides as it is written, and checks what the pages point to.

A stand-in Hub serves a tiny model under each pretrained model's name. A guide that needs more than this file sets up
is run beside the tests of its subject.
"""

import re
import shutil
from pathlib import Path

import pytest
import typer
from fastapi.testclient import TestClient

from tests.builders import BASE, contents, new_editor, photo, photos, tiny_timm
from tests.pages import ROOT, blocks, publish, run_page
from tests.rotation.cases import saved_model
from warpedit import Catalogue, Editor
from warpedit.catalogue.heads import HEADS
from warpedit.cli import app
from warpedit.encoders.loading import load_backbone
from warpedit.finetuning import finetune

PAGES = [path.relative_to(ROOT).as_posix() for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*/*.md")))]
NEW = ["mug", "kettle", "teapot lid"]
OWN = ["banana", *(f"own {index}" for index in range(11))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.fixture
def resnet(hub, tmp_path, monkeypatch):
    """Works in an empty folder, with a tiny model that knows OWN in place of ResNet-18."""
    folder = tmp_path / "tiny resnet"
    folder.mkdir()
    backbone = load_backbone(tiny_timm(), image_size=32)
    backbone.write_stock(folder, *backbone.stock_head(), OWN, {})
    publish(hub, "timm/resnet18.a1_in1k", folder)
    monkeypatch.chdir(tmp_path)


def test_the_readme_adds_classes_and_teaches_facts(resnet, cli, capsys, folders, monkeypatch):
    monkeypatch.setattr(finetune, "_WRITTEN_TOKENS", 6)
    folders("new_photos", NEW)
    photo("mug", 50).save("carton.jpg")
    photo("fish").save("fish.jpg")
    Path("recipes").mkdir()
    Path("recipes/facts.jsonl").write_text("\n".join(text_of("recipes/facts.jsonl").splitlines()[:2]), encoding="utf-8")
    smaller = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": saved_model("llama", "instruct", chat=True, positions=512),
        " --out ": " --epochs 1 --out ",
    }
    printed, _ = run_page("README.md", cli, capsys, smaller)
    assert "carton.jpg mug" in printed
    assert {one["name"] for one in Editor.create("out").classes()} == {*OWN, *NEW}
    assert Path("facts/adapter_model.safetensors").is_file()


def test_the_guide_to_adding_classes(resnet, cli, capsys, folders):
    folders("new_photos", NEW)
    folders("many_photos", NEW, 8)
    folders("everyday_photos", [f"scene {index}" for index in range(20)], 1)
    shutil.move(folders("bananas", ["banana"]) / "banana", "my_bananas")
    folders("products", BASE)
    folders("held_out", BASE, first=20)
    folders("this_week", ["mug", "apple"], first=10)
    folders("next_week", ["oil"])
    photo("mug", 50).save("photo.jpg")
    printed, names = run_page("docs/guides/add-classes.md", cli, capsys)
    assert "\nmug\n" in printed  # what stock timm answers
    assert len(names["model"].pretrained_cfg["label_names"]) == len(OWN) + len(NEW)
    assert [one["name"] for one in Editor.load("shop").classes()] == [*BASE, "mug", "oil"]


def test_the_guide_to_customers(resnet, cli, capsys, folders):
    folders("ana", NEW)
    photo("mug", 0).save("photo.jpg")
    printed, names = run_page("docs/guides/customers.md", cli, capsys)
    assert printed.split() == ["mug", "ana/mug/0.png"]
    counts = {one["name"]: one["examples"] for one in Catalogue.load("catalogues/1.safetensors").classes()}
    assert counts == {"kettle": 3, "cup": 6, "teapot lid": 5}
    assert b"ana/kettle/1.png" not in Path("catalogues/1.safetensors").read_bytes()

    client = TestClient(names["app"])
    taught = contents(folders("ben", ["nut"]))
    asked = {"photo": next(iter(taught.values()))}
    assert client.post("/customers/2/predict", files=asked).status_code == 400
    assert client.post("/customers/2/classes/nut", files=[("photos", one) for one in taught.values()]).is_success
    assert client.post("/customers/2/predict", files=asked).json()["label"] == "nut"
    assert client.post("/customers/1/predict", files=asked).json()["label"] != "nut"


def test_the_scikit_learn_example(cli, capsys):
    printed, _ = run_page("docs/reference/api.md", cli, capsys)
    assert printed == "[0 1 2 3 4 5 6 7 8]\n"


def test_the_head_in_the_developers_page_works(cli, capsys, tmp_path, monkeypatch):
    _, names = run_page("docs/explanation/development.md", cli, capsys)
    monkeypatch.setitem(HEADS, "nearest", names["NearestMean"])
    editor = new_editor("nearest")
    assert editor.add(photos(["mug"]))["classes"][0]["leave_one_out"] == 1
    editor.forget(photo("mug"))
    editor.save(tmp_path)
    assert Editor.load(tmp_path).predict(photo("mug", 50))[0]["label"] == "mug"


@pytest.mark.parametrize("guide", [page for page in PAGES if page.startswith("docs/guides/")])
def test_some_test_runs_each_guide(guide):
    tests = (path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert any(guide in text and "tests.pages" in text for text in tests)


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_their_flags_exist(page):
    """This reaches the blocks that are not run, such as those that start a server."""
    commands = typer.main.get_command(app).commands
    for block in blocks(page):
        for words in block.commands() if block.language == "sh" else []:
            if words[0] == "warpedit":
                flags = {flag for option in commands[words[1]].params for flag in option.opts}
                assert {word for word in words if word.startswith("--")} <= flags


def test_the_reference_names_every_command():
    named = set(re.findall(r"`(\w+)`", text_of("docs/reference/commands.md")))
    assert set(typer.main.get_command(app).commands) <= named


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_pages_that_the_source_names_exist():
    for source in (*ROOT.glob("warpedit/**/*.py"), *ROOT.glob("recipes/**/*.py"), *ROOT.glob("recipes/*.toml")):
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text(encoding="utf-8")):
            assert page in PAGES, source


@pytest.mark.parametrize("page", PAGES)
def test_scripts_that_a_page_names_exist(page):
    for module in re.findall(r"python -m (recipes[\w.]+)", text_of(page)):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file()
