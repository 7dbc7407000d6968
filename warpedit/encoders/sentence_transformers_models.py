"""sentence-transformers models, and transformers' bare encoders under mean pooling.

`model` is the encoder, so its layers have the same names either way. The library's own modules follow it as `stages`.
"""

import copy
import json
import logging
import posixpath
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError
from tokenizers import Tokenizer
from torch import Tensor, nn

from warpedit.encoders import transformers_files as files
from warpedit.encoders.backbone import source_arguments, tap, write_json
from warpedit.encoders.checkpoints import Checkpoint
from warpedit.encoders.guards import check_numbers, check_size, close, private_copy
from warpedit.encoders.sources import HubUnreachable, Options, Source, origin
from warpedit.encoders.text import TextBackbone, find_tokenizer, reads_text, refuse_image_options
from warpedit.encoders.tokens import LONGEST, Tokens, TokenSettings, probe_sentences
from warpedit.errors import WarpeditError

try:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules
except ImportError as error:
    raise WarpeditError('Text encoders need an extra. In the checkout, run: pip install ".[text]"') from error

logger = logging.getLogger(__name__)

_STAGES = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")
# Files without which the library would fall back on its defaults, such as mean pooling.
_MODULE_SETTINGS = {
    "Transformer": ("sentence_bert_config.json", "tokenizer_config.json"),
    "Pooling": ("config.json",),
    "Dense": ("config.json",),
}
_E5_PROMPT = "query: "


class SentenceBackbone(TextBackbone):
    library = "sentence-transformers"

    def __init__(self, model: Any, stages: list[Any], tokens: Tokens, labels: list[str] | None) -> None:
        """The last of `stages` is the head: a Dense with no activation."""
        super().__init__(model, [], labels, tokens)
        self.stages: Any = nn.Sequential(*stages).eval().requires_grad_(False)
        tap(stages[-1].linear)
        self.skipped = 0 if getattr(stages[0], "include_prompt", True) else tokens.prompt_length()

    @property
    def task(self) -> str:
        return "feature-extraction"

    def classifier_layers(self) -> list[Any]:
        return [self.stages[-1].linear]

    def logits(self, inputs: Tensor) -> Tensor:
        named = self.onnx_inputs(inputs)
        mask = named["attention_mask"]
        if self.static:
            mean = (self.model(named["input_ids"]) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            return self.stages({"sentence_embedding": mean})["sentence_embedding"]
        if self.skipped:  # Pooling's own way of leaving out the prompt cannot be traced
            mask = mask * (torch.arange(mask.shape[1], device=mask.device) >= self.skipped)
        states = self.model(**named, return_dict=True).last_hidden_state
        return self.stages({"token_embeddings": states, "attention_mask": mask})["sentence_embedding"]

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config = None
        state = self.plain_state()
        if not self.static:
            config, weights = files.packed(self.model, state, None)
            state = safetensors.torch.load(weights)
        stages = [{"type": type(stage).__name__, "config": stage.get_config_dict()} for stage in self.stages]
        state |= {f"stages.{key}": tensor.cpu().contiguous() for key, tensor in self.stages.state_dict().items()}
        description = {"config": config, "stages": stages, "tokens": self.tokens.settings.model_dump()}
        return description | {"labels": self.labels}, safetensors.torch.save(state)

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        if self.static:
            tokenizer = Tokenizer.from_str(self.tokens.tokenizer.to_str())
            modules.StaticEmbedding(tokenizer, self.plain_state()["weight"]).save(str(folder))
            write_json(folder / "config.json", {"label_names": names, "warpedit": notes})
        else:
            files.save(self.model, self.plain_state(), folder, None, label_names=names, warpedit=notes)
            self.tokens.write_stock(folder)
            write_json(folder / "sentence_bert_config.json", {"max_seq_length": self.max_length})
        places = {"": modules.StaticEmbedding if self.static else modules.Transformer}
        for index, stage in enumerate([*map(private_copy, self.stages[:-1]), _head(weight, bias)], start=1):
            place = folder / f"{index}_{type(stage).__name__}"
            place.mkdir()
            stage.save(str(place))
            places[place.name] = type(stage)
        listed = [
            {"idx": index, "name": str(index), "path": path, "type": f"{kind.__module__}.{kind.__name__}"}
            for index, (path, kind) in enumerate(places.items())
        ]
        write_json(folder / "modules.json", listed)
        prompt = self.tokens.settings.prompt
        prompts = {"prompts": {"classification": prompt}, "default_prompt_name": "classification"} if prompt else {}
        write_json(folder / "config_sentence_transformers.json", {"model_type": "SentenceTransformer"} | prompts)

    def usage(self, source: str, revision: str | None = None) -> str:
        names = 'json.loads(Path(cached_file({}, filename="config.json")).read_bytes())["label_names"]'
        lines = [
            "import json",
            "from pathlib import Path\n",
            "from sentence_transformers import SentenceTransformer",
            "from transformers.utils import cached_file\n",
            f"model = SentenceTransformer({source_arguments(source, revision)})",
            f"names = {names.format(source_arguments(source, revision))}",
            'probabilities = model.encode("A sentence.", convert_to_tensor=True).softmax(0)',
            "print(names[probabilities.argmax()])",
        ]
        return "\n".join(lines)


def unpack(description: dict[str, Any], weights: bytes) -> SentenceBackbone:
    state = safetensors.torch.load(weights)
    own = {key.removeprefix("stages."): state.pop(key) for key in list(state) if key.startswith("stages.")}
    check_numbers(description["stages"])
    check_size(lambda: nn.Sequential(*map(_stage, description["stages"])), own)
    stages = nn.Sequential(*map(_stage, description["stages"]))
    stages.load_state_dict(own)
    if description["config"] is None:
        model = nn.Embedding.from_pretrained(state["weight"])
    else:
        model = files.unpacked(description["config"], state, _architecture)
    tokens = Tokens(TokenSettings.model_validate(description["tokens"]))
    return SentenceBackbone(model, list(stages), tokens, description["labels"])


def from_source(source: Source, options: Options) -> SentenceBackbone:
    refuse_image_options(options)
    listed = source.file("modules.json")
    if not listed:
        return _mean_pooled(files.read_config(source), source, options)
    source.ask_for("config_sentence_transformers.json")
    for module in json.loads(listed.read_bytes()):
        names = _MODULE_SETTINGS.get(module["type"].rpartition(".")[2], ())
        source.ask_for(*(posixpath.join(module["path"], name) for name in names))
    with files.quietly():
        model = SentenceTransformer(source.name, device="cpu", **files.hub_arguments(source))
    return _taken_over(model.float().eval(), source, options)


def from_module(model: Any, options: Options) -> SentenceBackbone:
    refuse_image_options(options)
    if isinstance(model, transformers.PreTrainedModel):
        own = Checkpoint.of(model.base_model.state_dict(), "The model")
        return _mean_pooled(model.config, origin(model.config.name_or_path), options, own)
    if not isinstance(model, SentenceTransformer):
        raise WarpeditError(f"{type(model).__name__} gives no one vector for a sentence. Give a SentenceTransformer.")
    config = getattr(model.transformers_model, "config", None)
    return _taken_over(private_copy(model), origin(getattr(config, "name_or_path", "")), options)


def _mean_pooled(config: Any, source: Source, options: Options, own: Checkpoint | None = None) -> SentenceBackbone:
    tokenizer = find_tokenizer(source, options)
    if checkpoint := options.weights or own:
        model, _ = files.from_checkpoint(_architecture(config), config, checkpoint, lambda _: [])
    else:
        model, _ = files.from_files(_architecture(config), source, lambda _: [])
    tokens = Tokens.of(tokenizer, model, _E5_PROMPT if _is_e5(source) else "")
    width = model(torch.tensor([tokens.encode("a").ids])).last_hidden_state.shape[2]
    backbone = SentenceBackbone(model, [modules.Pooling(width, "mean"), _untrained_head(width)], tokens, None)
    backbone.check_padding()
    return backbone


@torch.no_grad()
def _taken_over(whole: Any, source: Source, options: Options) -> SentenceBackbone:
    options.refuse("A sentence-transformers model", "processor")
    first, *stages = whole.children()
    unknown = [stage for stage in stages if type(stage).__name__ not in _STAGES]
    static = isinstance(first, modules.StaticEmbedding)
    if unknown or not (static or (isinstance(first, modules.Transformer) and reads_text(first.config.to_dict()))):
        raise WarpeditError(
            f"The model's module {type((unknown or [first])[0]).__name__} cannot be stored. warpedit takes a "
            f"Transformer of text or a StaticEmbedding, followed by any of {', '.join(_STAGES)}."
        )
    prompt = whole.prompts.get(whole.default_prompt_name) or ""
    if not whole.default_prompt_name and (whole.prompts.get("query") == _E5_PROMPT or _is_e5(source)):
        prompt = _E5_PROMPT
    if static:
        options.refuse("A table of static embeddings", "weights")
        model = nn.Embedding.from_pretrained(first.embedding.weight)
        tokens = _static_tokens(first.tokenizer, prompt)
    else:
        model = first.auto_model
        tokens = Tokens.of(first.tokenizer, first.auto_model, prompt)
    expected = whole.encode(probe_sentences(3), prompt=prompt, convert_to_tensor=True, show_progress_bar=False)
    labels = source.config.get("label_names") if "warpedit" in source.config else None
    if labels and (not isinstance(stages[-1], modules.Dense) or stages[-1].out_features != len(labels)):
        labels = None
    backbone = SentenceBackbone(
        model, stages if labels else [*stages, _untrained_head(expected.shape[1])], tokens, labels
    )
    if not close((backbone.logits if labels else backbone)(backbone.probe(3)), expected):
        raise WarpeditError(
            "The model does more to a sentence than add a prompt and tokenize it, as with a chat template, so its "
            "vectors cannot be reproduced. Use another model."
        )
    if options.weights:
        if any(True for stage in stages for _ in stage.parameters()):
            raise WarpeditError(
                "`weights` would replace only this model's encoder. Give a folder of its save() instead."
            )
        backbone.model = files.from_checkpoint(type(model), model.config, options.weights, lambda _: [])[0]
    return backbone


def _static_tokens(tokenizer: Tokenizer, prompt: str) -> Tokens:
    plain = copy.deepcopy(tokenizer)
    plain.post_processor = None  # the table is read without special tokens
    limit = (plain.truncation or {}).get("max_length", LONGEST)
    return Tokens(
        TokenSettings(tokenizer=plain.to_str(), max_length=min(limit, LONGEST), pad_token_id=0, prompt=prompt)
    )


def _is_e5(source: Source) -> bool:
    """These models are trained with a prompt that only their cards state."""
    if "warpedit" in source.config:  # an export states its own
        return False
    if re.search(r"\be5-(small|base|large)(?!.*instruct)", Path(source.name).name, re.IGNORECASE):
        return True
    try:
        card = source.card()
    except (HubUnreachable, HfHubHTTPError):
        if not source.is_guess:
            raise
        logger.warning("The card of %s cannot be fetched, so a prompt that only it states is not added.", source.name)
        return False
    return f'"{_E5_PROMPT}"' in card and '"passage: "' in card


def _architecture(config: Any) -> Any:
    encoders = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # for T5, only the encoder
    return files.class_for(encoders if type(config) in encoders else transformers.MODEL_MAPPING, config, "encoder")


def _head(weight: Tensor, bias: Tensor) -> Any:
    weight = weight.detach().cpu().contiguous().clone()
    bias = bias.detach().cpu().clone()
    return modules.Dense(weight.shape[1], len(weight), True, nn.Identity(), weight, bias)


def _untrained_head(width: int) -> Any:
    return _head(torch.eye(2, width), torch.zeros(2))


def _stage(stored: dict[str, Any]) -> nn.Module:
    """Built by name from a short list, since a stored description may be a stranger's."""
    if stored["type"] not in _STAGES:
        raise WarpeditError(f"The stored model has a module {stored['type']!r}, which is none of {', '.join(_STAGES)}.")
    settings = dict(stored["config"])
    if "activation_function" in settings:
        name = settings["activation_function"].rpartition(".")[2]
        if name not in ("Identity", *nn.modules.activation.__all__):
            raise WarpeditError(f"The model's Dense module has the activation {name!r}, which is not one of torch's.")
        settings["activation_function"] = getattr(nn, name)()
    return getattr(modules, stored["type"])(**settings)
