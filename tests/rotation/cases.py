"""One table of layers and small models feeds every test of the transform."""

from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from timm.layers import Conv2dSame
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.builders import tiny_timm
from warpedit import protect, rotate_model
from warpedit.rotation.coordinates import rotated_layers

CLASSES = 4
IMAGES = [(torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.arange(4))]
TEXTS = [
    {"input_ids": ids, "labels": ids}
    for ids in torch.randint(30, (2, 6, 8), generator=torch.Generator().manual_seed(0))
]


class Reader(nn.Module):
    """Reads its child's weight itself, as BEiT's attention does."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 8)

    def forward(self, x):
        return F.linear(x, weight=self.inner.weight, bias=self.inner.bias)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, x):
        return self.inner(self.inner(x).tanh())


@dataclass
class Case:
    build: Any
    shape: tuple
    layers: Any = "0"

    def model(self):
        torch.manual_seed(0)
        first = self.build()
        if self.layers != "0":
            return first.double().eval()
        model = nn.Sequential(first, nn.ReLU(inplace=True), nn.Flatten(), nn.LazyLinear(CLASSES)).eval()
        model(torch.zeros(2, *self.shape))
        return model.double()

    def batches(self, seed=0, count=2):
        generator = torch.Generator().manual_seed(seed)
        return [
            (
                torch.randn(6, *self.shape, generator=generator).double(),
                torch.randint(CLASSES, (6,), generator=generator),
            )
            for _ in range(count)
        ]


IMAGE = (4, 7, 8)
CASES = {
    "linear": Case(lambda: nn.Linear(6, 8), (6,)),
    "tokens": Case(lambda: nn.Linear(6, 8, bias=False), (3, 6)),
    "conv": Case(lambda: nn.Conv2d(4, 6, 3, padding=1), IMAGE),
    "strided": Case(lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(0, 1)), IMAGE),
    "grouped": Case(lambda: nn.Conv2d(4, 6, 3, groups=2), IMAGE),
    "depthwise": Case(lambda: nn.Conv2d(4, 4, 3, groups=4, padding=1), IMAGE),
    "dilated": Case(lambda: nn.Conv2d(4, 6, 3, dilation=2, padding=2), IMAGE),
    "reflect": Case(lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), IMAGE),
    "same": Case(lambda: nn.Conv2d(4, 6, (2, 3), padding="same"), IMAGE),
    "timm-same": Case(lambda: Conv2dSame(4, 6, 3, stride=2), IMAGE),
    "conv1d": Case(lambda: nn.Conv1d(4, 6, 3, padding="valid"), (4, 9)),
    "conv3d": Case(lambda: nn.Conv3d(2, 3, 2, padding=1), (2, 3, 3, 3)),
    "transformers-conv1d": Case(lambda: Conv1D(8, 6), (3, 6)),
    "read-by-parent": Case(Reader, (6,)),
    "called-twice": Case(Twice, (6,)),
    "attention": Case(lambda: nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True), (3, 8)),
    "resnet": Case(lambda: tiny_timm(num_classes=CLASSES), (3, 32, 32), ["layer2"]),
    "vit": Case(lambda: tiny_timm("test_vit", CLASSES, img_size=32), (3, 32, 32), ["blocks.5.attn"]),
}


def each_of(kinds):
    sees_attention = hasattr(torch.overrides, "redispatch_function")
    needs_it = pytest.mark.skipif(not sees_attention, reason="this torch hides the layers inside MultiheadAttention")
    cases = [pytest.param(CASES[kind], id=kind, marks=[needs_it] if kind == "attention" else []) for kind in kinds]
    return pytest.mark.parametrize("case", cases)


every_case = each_of(CASES)


def train(model, batches, optimizer):
    for inputs, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def protected(model, old, layers="auto", **options):
    protect(rotate_model(model, layers, old, **options), old)
    return model


def tuned(case, **options):
    model = protected(case.model(), case.batches(), case.layers, **options)
    train(model, case.batches(1), torch.optim.AdamW(model.parameters(), 0.01))
    return model


def masks(model):
    return {layer.name: change.space.mask for layer, change in rotated_layers(model)}


def language_model(kind, vocabulary=30, positions=64):
    """Two blocks, wide enough that a compact basis is not the full one."""
    torch.manual_seed(0)
    shared = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": positions}
    shared |= {"hidden_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shared)).eval()


TEMPLATE = (
    "{% for message in messages %}<{{ message.role[0] }}>{{ message.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def letter_tokenizer(chat=False):
    """One token for each byte."""
    vocabulary = {letter: index for index, letter in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.chat_template = TEMPLATE if chat else None
    return tokenizer


def saved_model(kind, folder, chat=False, positions=128):
    tokenizer = letter_tokenizer(chat)
    tokenizer.save_pretrained(folder)
    language_model(kind, len(tokenizer), positions).save_pretrained(folder)
    return str(folder)


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(1)
    is_gpt2 = getattr(getattr(model, "config", None), "model_type", None) == "gpt2"
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, fan_in_fan_out=is_gpt2, **options))
