"""A causal language model and its tokenizer, under a new LoRA adapter or an earlier one."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from warpedit.encoders.sources import locate
from warpedit.encoders.transformers_files import quietly
from warpedit.errors import WarpeditError
from warpedit.rotation.modes import keep_differentiable
from warpedit.runtime import has_native_bf16

logger = logging.getLogger(__name__)

RANK = 16
_ALPHA = 16  # whatever the rank, so that one learning rate suits all ranks


def load(name: str, adapter: Path | None, rank: int, four_bit: bool, device: torch.device) -> tuple[Any, Any]:
    source = locate(name)
    dtype = torch.bfloat16 if device.type == "cuda" and has_native_bf16(device) else torch.float32
    options: dict[str, Any] = {"revision": source.revision, "trust_remote_code": False}
    try:
        with quietly():
            tokenizer = AutoTokenizer.from_pretrained(source.name, **options)
            if four_bit:
                options["quantization_config"] = _four_bit_config(dtype)
            base, loading = AutoModelForCausalLM.from_pretrained(
                source.name, dtype=dtype, device_map=device, output_loading_info=True, **options
            )
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise WarpeditError(f"{name} cannot be loaded as a causal language model: {reason}") from error
    keep_differentiable(base)
    if loading["missing_keys"] or _sees_later_tokens(base):
        raise WarpeditError(f"{name} was not trained as a causal language model. Give one that writes text.")
    if adapter is None:
        is_transposed = any(type(module).__name__ == "Conv1D" for module in base.modules())
        config = LoraConfig(
            r=rank, lora_alpha=_ALPHA, target_modules="all-linear", fan_in_fan_out=is_transposed, task_type="CAUSAL_LM"
        )
        return get_peft_model(base, config, revision=source.revision), tokenizer
    return _with_adapter(base, adapter, name), tokenizer


@torch.no_grad()
def _sees_later_tokens(model: Any) -> bool:
    """An encoder such as BERT loads as a causal model too. The configs do not say reliably which kind they are."""
    logits = model(input_ids=torch.tensor([[1, 2], [1, 3]], device=model.device)).logits.float()
    first, second = (logits[0] - logits[1]).norm(dim=1)
    return bool(first > max(1e-3, 10 * torch.finfo(model.dtype).eps) * second)


def _four_bit_config(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _with_adapter(base: Any, adapter: Path, name: str) -> Any:
    try:
        model = PeftModel.from_pretrained(base, str(adapter), is_trainable=True)
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise WarpeditError(f"The adapter {adapter} does not fit {name}: {reason}") from error
    trained_on = json.loads((adapter / "adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if trained_on and Path(trained_on).name != Path(base.name_or_path).name:
        logger.warning("%s was trained on %s, and this model is %s.", adapter, trained_on, name)
    return model
