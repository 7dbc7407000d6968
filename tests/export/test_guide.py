"""docs/guides/ship.md, run as it is written. .ci/device runs its program again where there is no torch."""

import pytest

from tests.builders import BASE, new_editor, photo, photos, write_folders
from tests.pages import publish, run_page
from warpedit import Editor

pytest.importorskip("onnxruntime")


def test_the_guide(hub, model_folder, cli, capsys, tmp_path, monkeypatch):
    publish(hub, "timm/resnet18.a1_in1k", model_folder)
    monkeypatch.chdir(tmp_path)
    editor = new_editor(tune="none")
    editor.add(write_folders(tmp_path / "photos", photos(["mug", "Ada Lovelace"])))
    editor.save("work")
    write_folders(tmp_path / "taught", photos(BASE))
    (tmp_path / "new").mkdir()
    photo("bread", 2).save("new/lunch.png")

    printed, _ = run_page("docs/guides/ship.md", cli, capsys)
    assert "lunch.png bread\n" in printed
    assert len(Editor.create("out").classes()) == len(BASE) + 2
    assert [(one["name"], one["examples"]) for one in Editor.load("work").classes()[3:]] == [("mug", 4)]
    assert list(hub.repos["me/shop"].tags) == ["session-0", "session-1", "session-2", "session-3"]
