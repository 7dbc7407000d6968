"""A folder or Hub repo that holds only a PEFT adapter."""

import json
from typing import Any

import safetensors.torch
import torch
import transformers

from warpedit.encoders.sources import Source, locate
from warpedit.encoders.text import TEXT_HEADS, reads_text
from warpedit.encoders.transformers_files import hub_arguments, quietly, read_config
from warpedit.errors import WarpeditError


def with_adapter(source: Source) -> Any:
    """The transformers classifier that the adapter names as its base, wrapped in it."""
    try:
        from peft import PeftModel
    except ImportError as error:
        raise WarpeditError(f"{source.name} is a PEFT adapter. To load it, run: pip install peft") from error
    name = json.loads(source.needed("adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if not name:
        raise WarpeditError(f"The adapter {source.name} names no base model. In Python, give the PeftModel itself.")
    base, state = locate(name), safetensors.torch.load_file(source.needed("adapter_model.safetensors"))
    heads = [
        tensor
        for key, tensor in state.items()
        if key.endswith(".weight") and "lora_" not in key and {*TEXT_HEADS, "fc", "head"} & {*key.split(".")}
    ]
    config = read_config(base)
    if heads:  # the base's names are not those of a head that was trained since
        config.id2label = {index: f"LABEL_{index}" for index in range(min(map(len, heads)))}
        config.label2id = None
    if not heads and not any("Classification" in one for one in config.architectures or []):
        loader = transformers.AutoModel
    elif reads_text(config.to_dict()):
        loader = transformers.AutoModelForSequenceClassification
    else:
        loader = transformers.AutoModelForImageClassification
    with quietly():
        model = loader.from_pretrained(
            base.name, config=config, dtype=torch.float32, ignore_mismatched_sizes=bool(heads), **hub_arguments(base)
        )
        return PeftModel.from_pretrained(model, source.name, revision=source.revision, torch_device="cpu")
