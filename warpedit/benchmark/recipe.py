"""Recipes: TOML that says what to run, and nothing that could name code or a file."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from warpedit.catalogue.classifier import HeadSpec
from warpedit.errors import WarpeditError, suggest
from warpedit.limits import MAX_CLASSES, MAX_IMAGE_SIZE
from warpedit.records import PAPER_TUNING, BaseTraining, Record, TuneMode, Tuning, parse, usual_tuning

_MOST_BYTES = 2**20
Word = Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]
Count = Annotated[int, Field(ge=1, le=MAX_CLASSES)]


class DataSet(Record):
    layout: Literal["splits", "cub200", "miniimagenet"] = "splits"
    folder: Word | None = None  # so that --data may also be the folder above it
    base_per_class: Count | None = None
    old_folder: Word | None = None  # photos of the model's own classes: even rows refer, odd rows test


class Model(Record):
    name: str = Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")  # a Hub id, or a timm architecture
    pretrained: bool = True
    image_size: Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)] | None = None


class Protocol(Record):
    base_classes: Annotated[int, Field(ge=0, le=MAX_CLASSES)]  # 0 keeps the model's own
    new_classes: list[str] | None = None  # by default, all the others in label order
    ways: Count = 5
    shots: Count = 5
    draws: int = Field(default=5, ge=1, le=100)
    seed: int = Field(default=0, ge=0, lt=2**32)
    evaluate: Literal["every", "ends"] = "every"  # "ends" measures the first and last sessions only


class Gkeal(Record):
    """What is not given is chosen from the base set."""

    kernels: Annotated[int, Field(ge=0, le=10_000)] | None = None
    beta: Annotated[float, Field(gt=0)] | None = None
    gamma: Annotated[float, Field(gt=0)] | None = None
    copies: Annotated[float, Field(ge=0)] | None = None
    xi: Annotated[float, Field(gt=0)] | None = None


class Method(Record):
    head: Word = "whitened"
    tune: TuneMode | None = None
    paper: bool = False  # start from the WaRP paper's tuning settings, not ours
    tuning: dict[str, Any] = Field(default_factory=dict)
    gkeal: Gkeal = Gkeal()
    reference: bool = False
    adapt: bool | None = None  # to the base set first, as `init` does; see `Recipe.adapts`
    ways: Count | None = None
    shots: Count | None = None
    versus: str | None = None  # the method to report a paired gain over
    published: tuple[float, float] | None = None  # first and last session, in %

    def settings(self, shared: dict[str, Any]) -> Tuning:
        ours = usual_tuning(self.head)
        values = PAPER_TUNING.model_dump() | shared if self.paper else ours.model_dump(exclude_unset=True)
        return parse(Tuning, values | self.tuning, "A method's tuning")


class Recipe(Record):
    title: str
    note: str = ""
    data: DataSet = DataSet()
    model: Model
    protocol: Protocol
    base: BaseTraining | None = None
    paper: dict[str, Any] = Field(default_factory=dict)  # tuning settings shared by the methods with `paper = true`
    methods: dict[Word, Method] = Field(min_length=1)

    def adapts(self, method: Method) -> bool:
        """Unless it says, only the editor's own default does, and only on a pretrained model that is not trained."""
        if method.adapt is not None:
            return method.adapt
        default = method.head == "whitened" and method.tune is None and not method.paper and not method.tuning
        return default and self.model.pretrained and self.base is None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        keeps = self.protocol.base_classes == 0
        if keeps and (self.base or not self.data.old_folder):
            raise ValueError("base_classes = 0 needs data.old_folder, and takes no [base] table")
        for name, method in self.methods.items():
            method.settings(self.paper)
            if HeadSpec(method.head).kind.from_examples == keeps:
                raise ValueError(f"methods.{name}: the appended head goes with base_classes = 0, and only with it")
            if keeps and method.tune not in (None, "none") and not method.reference:
                raise ValueError(f"methods.{name}: tuning needs reference = true")
            if keeps and method.adapt:
                raise ValueError(f"methods.{name}: adapt needs base classes")
            if method.versus and method.versus not in self.methods:
                raise ValueError(f"methods.{name}.versus names no method")
        return self


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _builtin().glob("*.toml"))


def load_recipe(name: str, changes: Sequence[str] = (), only: Sequence[str] = ()) -> Recipe:
    """A built-in recipe or a file, with `KEY=VALUE` changes, and with `only` those methods if any."""
    source = _builtin() / f"{name}.toml" if name in recipe_names() else Path(name)
    if not source.is_file():
        raise WarpeditError(f"No such recipe or file: {name}. The recipes are {', '.join(recipe_names())}.")
    with source.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise WarpeditError(f"{name} is past the limit of 1 MiB for a recipe.")
    try:
        values = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise WarpeditError(f"{name} is not UTF-8, as TOML must be. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoted with escapes, since the cause is often a curly quote or a space that only looks like one.
        at = re.search(r"line (\d+)", str(error))
        line = "\n  " + ascii(data.decode("utf-8-sig").split("\n")[int(at[1]) - 1][:120]) if at else ""
        raise WarpeditError(f"{name} is not valid TOML: {error}{line}") from error
    for change in changes:
        _apply(values, change)
    recipe = parse(Recipe, values, f"The recipe {name}")
    for method in only:
        if method not in recipe.methods:
            raise WarpeditError(f"{name} has no method {method!r}.{suggest(method, recipe.methods)}")
    return recipe.model_copy(update={"methods": {key: recipe.methods[key] for key in only}}) if only else recipe


def _apply(values: dict[str, Any], change: str) -> None:
    key, equals, text = change.partition("=")
    *tables, last = key.strip().split(".")
    for table in tables:
        values = values.setdefault(table, {}) if isinstance(values, dict) else values
    if not equals or not isinstance(values, dict):
        raise WarpeditError(f"--set takes TABLE.KEY=VALUE, such as protocol.shots=20, not {change!r}.")
    try:
        values[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has taken the quotes off a string
        values[last] = text


def _builtin() -> Path:
    """`recipes/` is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "recipes" if (package / "recipes").is_dir() else package.with_name("recipes")
