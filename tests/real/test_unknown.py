"""Rejecting and finding with a few real examples, at the 5% level and with no held-out data."""

import copy

import pytest

from recipes.measure.features import TEXT_MODEL, read_split
from recipes.measure.unknown.bursts import burst, moved
from warpedit import Editor

VARIED = ["Kiwi", "Oatly-Oat-Milk", "Leek"]
INTENTS = {
    "refund": [
        "I want my money back",
        "Can I get a refund for this?",
        "How do I return an item and get refunded?",
        "Please reimburse my purchase",
        "The product is broken and I would like a refund",
    ],
    "track order": [
        "Where is my order?",
        "When will my package arrive?",
        "Can I track my delivery?",
        "Has my parcel shipped yet?",
        "What is the status of my order?",
    ],
    "password": [
        "I forgot my password",
        "How do I reset my password?",
        "I cannot log in to my account",
        "Please send me a link to change my password",
        "My password is not working",
    ],
}


def rejected(editor, vectors):
    return sum(one["label"] is None for one in editor.catalogue().predict(vectors))


@pytest.fixture(scope="module")
def empty(real_data):
    return Editor.create("timm/resnet18.a1_in1k", empty=True, device="cpu")


@pytest.fixture(scope="module")
def groceries(real_data):
    def pick(part, count):
        split = read_split(real_data, "grocery", part)
        return {name: [split.items[row].open() for row in split.shots(name, 0, count)] for name in VARIED}

    return pick


@pytest.fixture(scope="module")
def unrelated(real_data, empty):
    return empty.embed(read_split(real_data, "flickr1k", "test").items[:20])


def test_three_varied_classes_reject_unrelated_photos_even_after_a_wrong_one(empty, groceries, unrelated, real_data):
    editor = copy.copy(empty)
    editor.add(groceries("train", 5))
    editor.calibrate()
    assert rejected(editor, unrelated) >= 18
    assert rejected(editor, editor.embed(groceries("test", 7))) <= 4  # of 21
    editor.add({"Kiwi": read_split(real_data, "flickr1k", "test").items[100].open()})
    assert rejected(editor, unrelated) >= 18


def test_one_photo_is_enough_to_reject_unrelated_ones(empty, groceries, unrelated):
    counts = []
    for name, one in groceries("train", 1).items():
        editor = copy.copy(empty)
        editor.add({name: one})
        editor.calibrate()
        counts.append(rejected(editor, unrelated))
    assert sum(counts) >= 0.9 * len(VARIED) * len(unrelated)


def test_what_a_burst_taught_is_known_when_it_is_tilted_dimmer_or_nearer(empty, groceries, unrelated):
    things = {name: photo for name, (photo,) in groceries("train", 1).items()}
    editor = copy.copy(empty)
    editor.add({name: burst(photo, 0) for name, photo in things.items()})
    editor.calibrate()
    assert rejected(editor, editor.embed([one for photo in things.values() for one in moved(photo)])) <= 1
    assert rejected(editor, unrelated) >= 18


def test_the_capital_of_france_is_no_intent_and_is_not_found(real_data):
    editor = Editor.create(TEXT_MODEL, empty=True, device="cpu")
    editor.add(INTENTS)
    editor.calibrate()
    asked = {
        "What is the capital of France?": None,
        "Tell me a joke": None,
        "My package has not arrived": "track order",
        "I would like to be refunded": "refund",
        "I need a new password": "password",
    }
    assert [one["label"] for one in editor.predict(list(asked))] == list(asked.values())
    others = [item.open() for item in read_split(real_data, "wikitext2", "test").items[:1000:10]]
    found = editor.find([*asked, *others])
    assert {one["input"]: one["label"] for one in found if one["match"]} == {
        sentence: label for sentence, label in asked.items() if label
    }
