"""The last 5 of BANKING77's intents arrive: SetFit trains again on all 77, and the editor adds them.

python -m recipes.measure.text.setfit_peer warpedit --data DATA
python -m recipes.measure.text.setfit_peer setfit --data DATA [--iterations 20]    # after pip install setfit

Both get the same encoder and the same 8 sentences an intent. Times are CPU seconds on one thread, without loading.
SetFit's settings are its defaults, but for the number of pairs: by default it trains on about 375,000.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from recipes.measure.text.banking import MODEL, Sentences, flat, read, sessions, shots


def setfit(taught: Sentences, test: Sentences, iterations: int) -> dict[str, float]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MODEL, device="cpu")
    texts, names = flat(taught)
    rows = {name: row for row, name in enumerate(taught)}
    dataset = Dataset.from_dict({"text": texts, "label": [rows[name] for name in names]})
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, num_iterations=iterations, save_strategy="no", report_to="none")
        trainer = Trainer(model, settings, train_dataset=dataset)
        start = time.process_time()
        trainer.train()
        seconds = time.process_time() - start
    texts, names = flat(test)
    right = model.predict(texts, as_numpy=True, use_labels=False) == np.array([rows[name] for name in names])
    return {"accuracy": 100 * float(right.mean()), "seconds": seconds}


def warpedit(taught: Sentences, test: Sentences, model: str = MODEL) -> dict[str, float]:
    from warpedit import Editor

    base, *middle, last = sessions(taught)
    editor = Editor.create(model, base=base, device="cpu")
    for session in middle:
        editor.add(session)
    start = time.process_time()
    editor.add(last)
    seconds = time.process_time() - start
    return {"accuracy": 100 * editor.evaluate(test)["accuracy"], "seconds": seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("side", choices=["setfit", "warpedit"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--iterations", type=int, default=20, help="SetFit's num_iterations: 2 pairs a sentence each")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    given = shots(read(arguments.data, "train"), 0), read(arguments.data, "test")
    print(json.dumps(setfit(*given, arguments.iterations) if arguments.side == "setfit" else warpedit(*given)))
