"""From a photo to normalised pixels: the settings, the user's changes to them, and the transform."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from torch import Tensor

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_IMAGE_SIZE

_Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]
_Mean = Annotated[float, Field(ge=0, le=1)]
_Spread = Annotated[float, Field(gt=0, le=1)]
_EXPECTED = {
    "mean": "one number or three, from 0 to 1 (divide by 255 if they are grey levels)",
    "std": "one number or three, above 0 and at most 1 (divide by 255 if they are grey levels)",
    "crop": "the share of the resized photo to keep, from 0.25 to 1, or 'none' to squash the whole photo",
    "interpolation": "nearest, bilinear, bicubic or lanczos",
}


class Overrides(BaseModel):
    """What the user says of the preprocessing. None leaves a setting to the model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    mean: tuple[_Mean, _Mean, _Mean] | None = None
    std: tuple[_Spread, _Spread, _Spread] | None = None
    crop: Annotated[float, Field(ge=0.25, le=1)] | Literal["none"] | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _per_channel(cls, value: Any) -> Any:
        values = value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else np.ravel(value).tolist()
        return values * 3 if len(values) == 1 else values

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Overrides | None":
        given = {key: value for key, value in (given or {}).items() if value is not None}
        try:
            return cls.model_validate(given) if given else None
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            if key not in _EXPECTED:
                raise WarpeditError(
                    f"There is no preprocessing setting {key!r}, only {', '.join(_EXPECTED)}."
                ) from None
            raise WarpeditError(f"The preprocessing's {key} is {given[key]!r}. Give {_EXPECTED[key]}.") from None


class Preprocessing(BaseModel):
    """The arguments of timm's `create_transform`."""

    model_config = ConfigDict(extra="forbid")

    input_size: tuple[Literal[3], _Side, _Side]
    interpolation: str
    mean: list[float]
    std: list[float]
    crop_pct: float = Field(ge=0.25, le=2)
    crop_mode: str

    def changed(self, image_size: int | None, overrides: Overrides | None) -> "Preprocessing":
        settings = self.model_dump() | (overrides.model_dump(exclude_none=True) if overrides else {})
        if crop := settings.pop("crop", None):
            settings["crop_pct"], settings["crop_mode"] = (1.0, "squash") if crop == "none" else (crop, "center")
        if image_size:
            settings["input_size"] = (3, image_size, image_size)
        return Preprocessing(**settings)


def crop_share(crop: int, resize: int) -> float:
    """The `crop_pct` that, rounded down as timm does, resizes to exactly `resize`."""
    share = crop / resize
    return share if math.floor(crop / share) == resize else math.nextafter(share, 0)


class Pixels:
    """timm's transform, number for number, without the copies and checks of its last two steps."""

    def __init__(self, settings: Preprocessing) -> None:
        from timm.data import create_transform

        *self.steps, _to_tensor, _normalize = create_transform(**settings.model_dump()).transforms
        self.mean, self.std = (np.array(one, np.float32).reshape(-1, 1, 1) for one in (settings.mean, settings.std))

    def __call__(self, image: Image.Image) -> Tensor:
        for step in self.steps:
            image = step(image)
        pixels = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels /= 255
        pixels -= self.mean
        pixels /= self.std
        return torch.from_numpy(pixels)
