"""What all models of text share. A batch is token ids, padded on the right with -1."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.encoders.backbone import Backbone
from warpedit.encoders.guards import close
from warpedit.encoders.sources import Options, Source
from warpedit.encoders.tokens import Tokens, in_words, probe_sentences
from warpedit.errors import WarpeditError
from warpedit.runtime import device_of

TEXT_HEADS = ("classifier", "score", "classification_head")  # what transformers calls them
_NONSENSE = 256
VISION_KEYS = {"vision_config", "image_size", "patch_size", "num_channels"}
PADDING = -1


def reads_text(config: Mapping[str, Any]) -> bool:
    """Whether a transformers config is that of a model of text alone."""
    return "vocab_size" in config and not VISION_KEYS & config.keys()


class TextBackbone(Backbone):
    kind = "text"

    def __init__(self, model: nn.Module, classifiers: list[str], labels: list[str] | None, tokens: Tokens) -> None:
        super().__init__(model, classifiers, labels)
        self.tokens = tokens

    @property
    def static(self) -> bool:
        """Whether the encoder is a table of token vectors, which are averaged."""
        return isinstance(self.model, nn.Embedding)

    @property
    def image_size(self) -> int:
        return 0

    @property
    def max_length(self) -> int:
        return self.tokens.settings.max_length

    def prepare(self, text: str) -> Tensor:
        return torch.tensor(self.tokens(text))

    def collate(self, prepared: Sequence[Tensor]) -> Tensor:
        return nn.utils.rnn.pad_sequence(list(prepared), batch_first=True, padding_value=PADDING)

    def probe(self, count: int = 2) -> Tensor:
        encodings = (self.tokens.encode(sentence) for sentence in probe_sentences(count))
        return self.collate([torch.tensor(encoding.ids) for encoding in encodings])

    @torch.no_grad()
    def read_names(self, names: Sequence[str]) -> Tensor:
        """(names, width), on the CPU. Each is read alone, so that it has the same vector in any company."""
        device = device_of(self)
        encodings = (self.tokens.encode(in_words(name) or name) for name in names)
        return torch.cat([self(torch.tensor([encoding.ids], device=device)) for encoding in encodings]).cpu()

    @torch.no_grad()
    def read_nonsense(self) -> Tensor:
        """(sentences, width), on the CPU. A classifier is as sure of some of these as of any real sentence."""
        device = device_of(self)
        encodings = sorted((self.tokens.encode(one).ids for one in self.tokens.nonsense(_NONSENSE)), key=len)
        batches = ([torch.tensor(ids) for ids in encodings[start : start + 32]] for start in range(0, _NONSENSE, 32))
        return torch.cat([self(self.collate(batch).to(device)) for batch in batches]).cpu()

    def preprocessing(self) -> dict[str, Any]:
        return self.tokens.settings.model_dump(include={"max_length", "prompt", "pad_token_id"})

    def onnx_inputs(self, batch: Tensor) -> dict[str, Tensor]:
        """The batch as a tokenizer would give it."""
        real = batch != PADDING
        return {"input_ids": torch.where(real, batch, self.tokens.settings.pad_token_id), "attention_mask": real.long()}

    def from_onnx_inputs(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return torch.where(attention_mask != 0, input_ids, PADDING)

    def write_tokenizer(self, folder: Path) -> None:
        """Write the tokenizer.json whose `encode_batch` gives `onnx_inputs` from bare sentences."""
        self.tokens.write_whole(folder)

    @torch.no_grad()
    def check_padding(self) -> None:
        if not close(self(self.probe(2))[:1], self(self.probe(1))):
            raise WarpeditError(
                f"{type(self.model).__name__} reads the padding after a sentence, so its answers would depend on the "
                "other sentences in a batch. Use another model."
            )


def refuse_image_options(options: Options) -> None:
    options.refuse("A model of text", "image_size", "preprocessing", "model_args")


def find_tokenizer(source: Source, options: Options) -> Any:
    from transformers import AutoTokenizer

    if options.processor is not None:
        return options.processor
    # Given none of these, transformers makes a tokenizer that knows no words.
    files = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "spm.model", "sentencepiece.bpe.model")
    if not any(map(source.file, (*files, "tokenizer.model"))):
        raise WarpeditError(
            "The model came without its tokenizer. Save that into the model's folder with save_pretrained, or "
            "pass it as `processor`."
        )
    source.ask_for("tokenizer_config.json")
    return AutoTokenizer.from_pretrained(source.name, revision=source.revision, trust_remote_code=False)
