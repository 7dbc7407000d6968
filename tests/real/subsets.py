"""Cut-down copies of the real data sets."""

import pyarrow.parquet as pq


def thinned(file, count, folder):
    """Writes `file` into `folder` with `count` rows of each class, spread over those that it has."""
    table = pq.read_table(file)
    labels = table["label"].to_numpy()
    classes = ((labels == label).nonzero()[0] for label in sorted(set(labels)))
    rows = [row for some in classes for row in some[:: max(1, len(some) // count)][:count]]
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.take(rows), folder / file.name)
