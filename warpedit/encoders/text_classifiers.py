"""transformers' trained sequence classifiers."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor

from warpedit.encoders import transformers_files as files
from warpedit.encoders.backbone import last_linear
from warpedit.encoders.options import Options
from warpedit.encoders.sources import Source
from warpedit.encoders.text import TEXT_HEADS, TextBackbone, find_tokenizer, refuse_image_options
from warpedit.encoders.tokens import Tokens, TokenSettings


class SequenceBackbone(TextBackbone):
    library = "transformers"

    def __init__(self, model: Any, tokens: Tokens, headless: bool) -> None:
        model.config.pad_token_id = tokens.settings.pad_token_id  # by which a decoder finds a sentence's end
        super().__init__(model, _classifiers(model), None if headless else files.own_labels(model.config), tokens)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(**self.onnx_inputs(inputs), return_dict=True).logits

    def _pooled(self, seen: Tensor, inputs: Tensor) -> Tensor:
        if seen.ndim == 2:
            return seen
        # A decoder scores every token, and answers with the last that is not its padding token.
        real = self.onnx_inputs(inputs)["input_ids"] != self.tokens.settings.pad_token_id
        last = (torch.arange(real.shape[1], device=real.device) * real).argmax(1)
        return seen.gather(1, last[:, None, None].expand(-1, 1, seen.shape[2]))[:, 0]

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config, weights = files.packed(self.model, self.plain_state(), self.labels)
        return {"config": config, "tokens": self.tokens.settings.model_dump(), "headless": not self.labels}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        state = self.plain_state() | self.head_parameters(weight, bias)
        files.save(self.model, state, folder, names, problem_type=None, warpedit=notes)
        self.tokens.write_stock(folder)


def unpack(description: dict[str, Any], weights: bytes) -> SequenceBackbone:
    model = files.unpacked(description["config"], safetensors.torch.load(weights), _architecture)
    return SequenceBackbone(model, Tokens(TokenSettings.model_validate(description["tokens"])), description["headless"])


def load(config: Any, source: Source, options: Options) -> SequenceBackbone:
    refuse_image_options(options)
    tokenizer = find_tokenizer(source, options)
    if options.weights:
        model, headless = files.from_checkpoint(_architecture(config), config, options.weights, _classifiers)
    else:
        model, headless = files.from_files(_architecture(config), source, _classifiers)
    backbone = SequenceBackbone(model, Tokens.of(tokenizer, model), headless)
    backbone.check_padding()
    return backbone


def _architecture(config: Any) -> Any:
    return files.class_for(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, config, "sequence classifier")


def _classifiers(model: Any) -> list[str]:
    parts = [part for name, part in model.named_children() if name in TEXT_HEADS]
    return [name for part in parts if (name := last_linear(model, part))]
