"""What timm and torchvision share: a model that its architecture's name rebuilds, and timm's preprocessing."""

from pathlib import Path
from typing import Any

import safetensors.torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from warpedit.encoders.backbone import Backbone, write_json
from warpedit.encoders.checkpoints import numbered
from warpedit.encoders.pixels import Pixels, Preprocessing
from warpedit.limits import MAX_CLASSES


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    architecture: str = Field(pattern=r"^\w+$")
    model_args: dict[str, Any]
    num_classes: int = Field(ge=1, le=MAX_CLASSES)
    preprocessing: Preprocessing
    labels: list[str] | None


class NamedBackbone(Backbone):
    def __init__(self, model: nn.Module, classifiers: list[str], spec: Spec) -> None:
        super().__init__(model.float(), classifiers, spec.labels)
        self.spec = spec
        self.transform = Pixels(spec.preprocessing)

    @property
    def image_size(self) -> int:
        return max(self.spec.preprocessing.input_size[1:])

    def prepare(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    def preprocessing(self) -> dict[str, Any]:
        return self.spec.preprocessing.model_dump(mode="json")

    def pack(self) -> tuple[dict[str, Any], bytes]:
        return self.spec.model_dump(mode="json") | {"labels": self.labels}, safetensors.torch.save(self.plain_state())

    def _write(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], more: dict[str, Any]) -> None:
        config = {"architecture": self.spec.architecture, "num_classes": len(names), "label_names": names}
        write_json(folder / "config.json", config | {"model_args": self.spec.model_args} | more)
        state = self.plain_state() | self.head_parameters(weight, bias)
        safetensors.torch.save_file(state, folder / "model.safetensors", metadata={"format": "pt"})


def default_labels(count: int) -> list[str]:
    """ImageNet's names for a head of its size, as timm assumes."""
    subset = infer_imagenet_subset({"num_classes": count})
    return ImageNetInfo(subset).label_descriptions() if subset else numbered(count)
