import csv

import pytest

from tests.encoders.text_builders import sentences, tiny_sentence_model, tiny_sequence_classifier
from warpedit import Editor

BASE = ("refund", "card", "transfer")
PROBES = [found[0] for found in sentences([*BASE, "weather", "food", "music"], 1, 90).values()]


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return tiny_sentence_model(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    return tiny_sequence_classifier(tmp_path_factory.mktemp("classifier"))


@pytest.fixture
def start(encoder, classifier):
    """An editor on BASE, or for the head "appended" on a classifier's own two classes."""

    def create(head=None, **options):
        if head == "appended":
            return Editor.create(classifier, **options)
        return Editor.create(encoder, base=sentences(BASE, 8), head=head, **options)

    return create


@pytest.fixture(scope="session")
def intents(encoder, tmp_path_factory):
    """A saved workspace on BASE, which no test changes."""
    folder = tmp_path_factory.mktemp("intents")
    Editor.create(encoder, base=sentences(BASE, 8)).save(folder)
    return folder


def write_table(path, classes, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *((one, name) for name, found in classes.items() for one in found)])
    return path
