"""Seeded random histories, against a plain dict of what the catalogue should be."""

import copy
import random

import pytest

from tests.builders import new_editor, photo, scores
from warpedit import Editor


@pytest.mark.parametrize("head", ["whitened", "prototype", "gkeal", "appended"])
@pytest.mark.parametrize("seed", [1])
def test_saving_and_loading_anywhere_equals_never_stopping(tmp_path, head, seed):
    dice, steady, reloaded = random.Random(f"{head}{seed}"), new_editor(head), new_editor(head)
    expected = {one["id"]: one for one in steady.classes()}
    history, answers, next_id = [copy.deepcopy(expected)], [scores(steady)], len(expected)
    for step in range(1, 13):
        taught = [one for one in expected.values() if one["examples"]]
        action = dice.choice(["add", "rename", "rollback"] + ["top up", "remove"] * bool(taught and len(expected) > 3))
        target = dice.choice(taught if action == "top up" else list(expected.values()))
        images = [photo(f"thing {step}", index) for index in range(dice.randint(1, 3))]
        if action == "add":
            expected[next_id] = {"id": next_id, "name": f"new {step}", "session": len(history), "examples": len(images)}
            call, next_id = ("add", {f"new {step}": images}), next_id + 1
        elif action == "top up":
            call, target["examples"] = ("add", {target["name"]: images}), target["examples"] + len(images)
        elif action == "rename":
            call, target["name"] = ("rename", target["name"], f"name {step}"), f"name {step}"
        elif action == "remove":
            call = ("remove", expected.pop(target["id"])["name"])
        elif len(history) > 1:
            call = ("rollback", dice.randrange(len(history) - 1))
            expected = copy.deepcopy(history[call[1]])
        else:
            continue
        for editor in (steady, reloaded):
            getattr(editor, call[0])(*call[1:])
        if dice.random() < 0.6:
            reloaded.save(tmp_path / "work")
            reloaded = Editor.load(tmp_path / "work")
        history.append(copy.deepcopy(expected))
        answers.append(scores(steady))
        assert steady.classes() == reloaded.classes() == list(expected.values())
        assert scores(reloaded) == pytest.approx(answers[-1], abs=1e-5)
        if action == "rollback":
            assert answers[-1] == answers[call[1]]
