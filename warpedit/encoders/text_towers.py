"""The text towers of SigLIP and CLIP, which turn a class's name into a direction among the image features."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer
from torch import Tensor

from warpedit.encoders import transformers_files as files
from warpedit.encoders.sources import Options, Source
from warpedit.encoders.tokens import Tokens, TokenSettings, in_words
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy
from warpedit.progress import track

logger = logging.getLogger(__name__)

_ARCHITECTURES = {"siglip_text_model": "SiglipTextModel", "clip_text_model": "CLIPTextModel"}
_PROJECTIONS = ("text_projection.weight", "visual_projection.weight")  # CLIP's
_LONGEST = 512  # tokens


class _Built(NamedTuple):
    model: Any
    tokens: Tokens
    projections: list[Tensor]


class TextTower:
    """`packed` gives one safetensors file, which is read only when a name is new. It may come from a stranger."""

    def __init__(self, packed: Callable[[], bytes]) -> None:
        self.packed = packed
        self._built = Lazy(lambda: _build(packed()))

    def __deepcopy__(self, memo: dict[int, Any]) -> "TextTower":
        return self

    @torch.no_grad()
    def __call__(self, names: Sequence[str]) -> Tensor:
        """(names, width), on the CPU. Each is read alone, so that it has the same vector in any company."""
        try:
            model, tokens, projections = self._built()
            length = tokens.settings.max_length
            vectors = []
            for name in track(names, "Reading names"):
                ids = tokens.encode(caption(name)).ids
                # SigLIP was trained on padding that it can see, and pools the last position.
                padded = ids + [tokens.settings.pad_token_id] * (length - len(ids))
                vectors.append(model(input_ids=torch.tensor([padded])).pooler_output)
            found = torch.cat(vectors)
            found = F.normalize(found @ projections[0].T) @ projections[1] if projections else F.normalize(found)
            if not found.isfinite().all():
                raise ValueError("it gives NaN or infinite vectors.")
            return found
        except WarpeditError:
            raise
        except Exception as error:  # tokenizers raises plain exceptions
            raise WarpeditError(f"The model's text tower cannot be used: {str(error).strip()[:600]}") from error


def caption(name: str) -> str:
    """A name as the towers' training captions would have it."""
    return f"a photo of {in_words(name)}."


def find(config: Any, source: Source, options: Options) -> TextTower | None:
    """The text tower of a whole SigLIP or CLIP model, if its weights and its tokenizer are there."""
    tokens = _tokens(config.text_config, source, options)
    state = _state(config, source, options) if tokens else {}
    if not tokens or not state:
        logger.info("Class names will not help, as the model has no %s.", "text tower" if tokens else "tokenizer.json")
        return None
    settings = json.dumps({"config": files.inert(config.text_config.to_dict()), "tokens": tokens.model_dump()})
    tensors = {key: one.half().contiguous() for key, one in state.items() if one.is_floating_point()}
    packed = safetensors.torch.save(
        tensors | {"settings": torch.frombuffer(bytearray(settings.encode()), dtype=torch.uint8)}
    )
    return TextTower(lambda: packed)


def _tokens(config: Any, source: Source, options: Options) -> TokenSettings | None:
    given = getattr(options.processor, "tokenizer", None)
    if given is not None and hasattr(given, "backend_tokenizer"):
        text = given.backend_tokenizer.to_str()
        pad = given.pad_token
    elif (path := source.file("tokenizer.json")) and (settings := source.file("tokenizer_config.json")):
        text = path.read_text("utf-8")
        pad = json.loads(settings.read_bytes()).get("pad_token")
    else:
        return None
    pad_id = Tokenizer.from_str(text).token_to_id(pad["content"] if isinstance(pad, dict) else pad or "")
    return TokenSettings(
        tokenizer=text,
        max_length=config.max_position_embeddings,
        pad_token_id=config.pad_token_id if pad_id is None else pad_id,
    )


def _state(config: Any, source: Source, options: Options) -> Mapping[str, Tensor]:
    whole = transformers.MODEL_MAPPING[type(config)]
    try:
        if options.weights:
            model, _ = files.from_checkpoint(whole, config, options.weights, lambda _: [])
        else:
            model, _ = files.from_files(whole, source, lambda _: [])
    except WarpeditError:  # only the image tower was saved
        return {}
    return {key: one for key, one in model.state_dict().items() if key.startswith(("text_model.", *_PROJECTIONS))}


def _build(packed: bytes) -> _Built:
    state = safetensors.torch.load(packed)
    settings = json.loads(state.pop("settings").numpy().tobytes())
    projections = [state.pop(key).float() for key in _PROJECTIONS if key in state]
    tokens = TokenSettings.model_validate(settings["tokens"])
    if tokens.max_length > _LONGEST:
        raise WarpeditError(f"The model's text tower takes {tokens.max_length} tokens, past the limit of {_LONGEST}.")
    model = files.unpacked(settings["config"], state, lambda one: getattr(transformers, _ARCHITECTURES[one.model_type]))
    return _Built(model.eval(), Tokens(tokens), projections)
