"""The other names that a model's own classes go by."""

from timm.data import ImageNetInfo


def aliases(labels: list[str]) -> list[list[str]]:
    """For ImageNet's classes, each one's WordNet id and synonyms; for any other labels, nothing."""
    info = ImageNetInfo("imagenet-1k")
    known = info.label_descriptions()
    same = sum(a.split(",")[0] == b.split(",")[0] for a, b in zip(labels, known, strict=False))
    if len(labels) != len(known) or same < 0.95 * len(known):  # checkpoints respell a few
        return [[] for _ in labels]
    return [
        [synset, *(word for word in label.split(", ") if word != label)]
        for synset, label in zip(info.label_names(), labels, strict=True)
    ]
