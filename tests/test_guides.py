"""Runs each guide's code as written. A stand-in Hub serves a tiny model under the pretrained one's name."""

import re
import shlex
from pathlib import Path

import pytest

from tests.builders import BASE, contents, new_editor, photo, photos
from tests.store.hub_standin import Repo
from warpedit import Editor
from warpedit.catalogue.heads import HEADS

ROOT = Path(__file__).parents[1]
LAST_WORDS = {"add-classes": "Saved as session 1", "customers": "'name': 'oil'", "papers": "'count': 40"}


@pytest.mark.parametrize("guide", LAST_WORDS)
def test_a_guide_runs(guide, hub, cli, folders, model_folder, tmp_path, monkeypatch, capsys):
    hub.repos["timm/resnet18.a1_in1k"] = Repo(private=False, commits={"1" * 40: contents(model_folder)})
    folders("new_photos", ["mug", "kettle", "teapot lid"])
    folders("everyday_photos", [f"scene {index}" for index in range(20)], 1)
    folders("catalogue", BASE)
    folders("held_out", BASE, first=20)
    folders("this_week", ["mug", "apple"], first=10)
    folders("next_week", ["oil"])
    photo("mug", 50).save(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    names, said = {}, ""
    text = (ROOT / "docs" / "guides" / f"{guide}.md").read_text(encoding="utf-8")
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
            said = capsys.readouterr().out
            continue
        for line in code.splitlines():
            outcome = cli(*shlex.split(line)[1:])
            assert outcome.code == 0, outcome.err
            said = outcome.out
    assert LAST_WORDS[guide] in said


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_head_in_the_developers_page_works(tmp_path, monkeypatch):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/explanation/development.md").read_text("utf-8"), re.DOTALL
    )
    exec(code, names := {"__name__": __name__})
    monkeypatch.setitem(HEADS, "nearest", names["NearestMean"])
    editor = new_editor("nearest")
    assert editor.add(photos(["mug"]))["classes"][0]["leave_one_out"] == 1
    editor.forget(photo("mug"))
    editor.save(tmp_path)
    assert Editor.load(tmp_path).predict(photo("mug", 50))[0]["label"] == "mug"
