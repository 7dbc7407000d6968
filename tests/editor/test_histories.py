"""Random histories on a frozen backbone, against a classifier built directly from the surviving examples."""

import copy
import tempfile
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from tests.builders import BASE, PROBES, photo, scores, tiny_timm
from warpedit import Editor, WarpeditError

NAMES = st.sampled_from([*BASE, "mug", "nut", "oil"])
PICK = st.integers(0, 1000)


@cache
def blank(head):
    options = {} if head == "appended" else {"head": head, "empty": True}
    return Editor.create(tiny_timm(), image_size=32, **options)


def pick(options, number):
    return sorted(options)[number % len(options)]


def by_class(owners):
    classes = {}
    for key, name in sorted(owners.items(), reverse=True):
        classes.setdefault(name, []).append(photo(*key))
    return classes


class History(RuleBasedStateMachine):
    """`owners` says which class each photo should be in, and `past` what it said after each session."""

    def __init__(self, head, seen):
        super().__init__()
        self.head, self.seen, self.folder = head, seen, tempfile.TemporaryDirectory()
        self.editor, self.owners, self.past, self.drawn = copy.copy(blank(head)), {}, {0: {}}, 0
        self.add("apple", "apple", 3)
        self.add("bread", "bread", 2)

    def done(self, action):
        self.seen.add(action)
        self.past[self.editor.log()[-1]["session"]] = dict(self.owners)
        counts = {one["name"]: one["examples"] for one in self.editor.classes() if one["examples"]}
        assert counts == {name: len(some) for name, some in by_class(self.owners).items()}

    @rule(name=NAMES, looks=NAMES, count=st.integers(1, 3))
    def add(self, name, looks, count):
        keys = [(looks, self.drawn + index) for index in range(count)]
        self.drawn += count
        self.editor.add({name: [photo(*key) for key in keys]})
        self.owners |= dict.fromkeys(keys, name)
        self.done("add")

    @precondition(lambda self: self.owners)
    @rule(number=PICK)
    def forget(self, number):
        key = pick(self.owners, number)
        self.editor.forget([photo(*key)])
        del self.owners[key]
        self.done("forget")

    @precondition(lambda self: self.owners)
    @rule(number=PICK, to=NAMES)
    def move(self, number, to):
        key = pick(self.owners, number)
        nearest = self.editor.predict(photo(*key), explain=1)[0]["nearest"][0]
        assert nearest["label"] == self.owners[key]
        self.editor.move([nearest["id"]], to=to)
        self.owners[key] = to
        self.done("move")

    @precondition(lambda self: self.owners)
    @rule(number=PICK, other=NAMES)
    def merge_or_rename(self, number, other):
        name, action = pick(self.owners.values(), number), "merge" if other in self.owners.values() else "rename"
        if name != other:
            getattr(self.editor, action)(name, other)
            self.owners = {key: other if owner == name else owner for key, owner in self.owners.items()}
            self.done(action)

    @precondition(lambda self: self.owners)
    @rule(number=PICK)
    def remove(self, number):
        self.editor.remove(name := pick(self.owners.values(), number))
        self.owners = {key: owner for key, owner in self.owners.items() if owner != name}
        self.done("remove")

    @rule(number=PICK)
    def rollback(self, number):
        self.editor.rollback(session := pick(self.past, number))
        self.owners = dict(self.past[session])
        self.done("rollback")

    @rule(keep=st.integers(1, 4))
    def prune(self, keep):
        self.editor.prune(keep=keep)
        for session in sorted(self.past)[:-keep]:
            del self.past[session]
            with pytest.raises(WarpeditError, match="pruned"):
                self.editor.rollback(session)
        self.done("prune")

    @rule(load=st.booleans())
    def save(self, load):
        self.editor.save(work := Path(self.folder.name))
        self.editor = Editor.load(work) if load else self.editor
        self.done("load" if load else "save")

    def teardown(self):
        if self.owners:
            direct = copy.copy(blank(self.head))
            direct.add(by_class(self.owners))
            assert scores(self.editor) == pytest.approx(scores(direct), abs=1e-4)
            ours, theirs = ([one["familiarity"] for one in editor.predict(PROBES)] for editor in (self.editor, direct))
            assert ours == pytest.approx(theirs, abs=1e-3)
        self.folder.cleanup()


@pytest.mark.parametrize("head", ["whitened", "prototype", "gkeal", "appended"])
def test_any_history_ends_at_the_classifier_of_its_surviving_examples(head):
    seen = set()
    chosen = settings(
        max_examples=8,
        stateful_step_count=16,
        deadline=None,
        phases=[Phase.generate],
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(1)(lambda: History(head, seen)), settings=chosen)
    assert len(seen) >= 8
