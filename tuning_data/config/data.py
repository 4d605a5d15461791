"""The `data` section of a recipe."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tuning_data.config.checks import refusals
from tuning_data.config.dataset import BENCHMARK_KEYS, DatasetConfig, SharedOptions
from tuning_data.config.effects import IS_A_NAME, Affects
from tuning_data.config.phase import PhaseConfig
from tuning_data.config.section import PathText, listed
from tuning_data.config.stages import SPELLINGS, STAGES, stage_spelt, support_of
from tuning_data.config.ul2 import UL2Config

if TYPE_CHECKING:  # a type checker cannot read the table
    Stage = str
else:
    Stage = Literal[STAGES]
MixUnit = Literal["rows", "tokens", "trained_tokens"]
StopRule = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]
MAX_LANES = 65536


def _dataset_entries(entries: Any) -> Any:
    def is_entry(entry: Any) -> bool:
        return isinstance(entry, DatasetConfig) or (isinstance(entry, Mapping) and not hasattr(entry, "column_names"))

    entries = [entry if is_entry(entry) else {"path": entry} for entry in listed(entries)]
    return [each for entry in entries for each in (_blend(entry) if isinstance(entry, Mapping) else [entry])]


def _blend(entry: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Megatron's `0.3 a 0.7 b` stands for weighted datasets, and its `a b` for datasets in their own proportions."""
    path = entry.get("path")
    words = path.split() if isinstance(path, str) else []
    if len(words) < 2:
        return [entry]
    name = {"name": None} if len(words) > 2 else {}
    is_weighted = len(words) % 2 == 0 and all(re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", word) for word in words[::2])
    if is_weighted and not os.path.lexists(str(path)):
        return [{**entry, **name, "path": path, "weight": weight} for weight, path in zip(words[::2], words[1::2])]
    return [{**entry, "path": words}] if all(os.path.lexists(f"{word}.idx") for word in words) else [entry]


Datasets = Annotated[
    list[DatasetConfig],
    BeforeValidator(_dataset_entries, json_schema_input_type=list[str | list[str] | DatasetConfig] | str),
]


class DataConfig(SharedOptions):
    """What to read and how to turn it into batches: the `data` section of a recipe.

    >>> config = DataConfig(stage="dpo", datasets=["pairs.jsonl"], max_length=512)
    >>> config.datasets[0].path, config.max_length
    ('pairs.jsonl', 512)
    """

    stage: Annotated[Stage, Affects.TOKENS] = "sft"
    datasets: Annotated[Datasets, Affects.SOURCE, IS_A_NAME] = []
    eval_datasets: Annotated[Datasets, Affects.SOURCE, IS_A_NAME] = []
    decontaminate: Annotated[Datasets, Affects.PLAN, IS_A_NAME] = []
    dataset_dir: Annotated[PathText | None, Affects.SOURCE, IS_A_NAME] = None
    merge_eval: Annotated[bool, Affects.PLAN] = False
    encoder_decoder: Annotated[bool | None, Affects.TOKENS] = None
    packing: Annotated[bool | None, Affects.PLAN] = None
    pack_documents: Annotated[Literal["join", "best_fit"], Affects.PLAN] = "join"
    isolate_documents: Annotated[bool, Affects.PLAN] = True
    bos_every_row: Annotated[bool, Affects.PLAN] = False
    overlap: Annotated[NonNegativeInt, Affects.PLAN] = 0
    share_prefixes: Annotated[bool, Affects.PLAN] = False
    ul2: Annotated[UL2Config, Affects.PLAN] = UL2Config()
    batch_tokens: Annotated[PositiveInt | None, Affects.SERVING] = None
    mix: Annotated[Literal["concat", "interleave"] | None, Affects.PLAN] = None
    mix_by: Annotated[MixUnit, Affects.PLAN] = "rows"
    stop: Annotated[StopRule, Affects.PLAN] = "first_exhausted"
    phases: Annotated[list[PhaseConfig], Affects.PLAN] = []
    streaming: Annotated[bool, Affects.SERVING] = False
    buffer_size: Annotated[PositiveInt, Affects.SERVING] = 16384
    lanes: Annotated[Annotated[int, Field(ge=1, le=MAX_LANES)] | None, Affects.SERVING] = None
    track: Annotated[bool, Affects.SERVING] = False
    seed: Annotated[int, Field(ge=0, lt=2**63), Affects.PLAN] = 42
    num_workers: Annotated[NonNegativeInt | None, Affects.MACHINE] = None
    executor: Annotated[Literal["local", "ray"], Affects.MACHINE] = "local"
    cache_dir: Annotated[PathText | None, Affects.MACHINE] = None
    tokenized_path: Annotated[Annotated[PathText, Field(min_length=1)] | None, Affects.MACHINE] = None
    rebuild: Annotated[bool, Affects.MACHINE] = False

    @property
    def packs(self) -> bool:
        return support_of(self.stage).packs_by_default if self.packing is None else self.packing

    @property
    def interleaves(self) -> bool:
        weighted = bool(self.phases) or any(dataset.weight is not None for dataset in self.datasets)
        return weighted if self.mix is None else self.mix == "interleave"

    @property
    def has_only_a_folder(self) -> bool:
        """Whether its `tokenized_path` must be there already, since there are no datasets to build it from."""
        return bool(self.tokenized_path) and not self.datasets

    def resolved(self) -> tuple[list[DatasetConfig], list[DatasetConfig]]:
        """The training and the evaluation datasets, each with a name of its own and the shared options filled in."""
        entries = [*self.datasets, *self.eval_datasets]
        taken = {entry.name for entry in entries}
        resolved = []
        for entry in entries:
            name = entry.name or _free_name(_default_name(entry), taken)
            taken.add(name)
            inherited = {key: getattr(self, key) for key in SharedOptions.model_fields.keys() - entry.model_fields_set}
            unweighted = {"weight": None} if self.phases else {}
            resolved.append(entry.model_copy(update={**inherited, **unweighted, "name": name}))
        held_out = [entry.model_copy(update={"eval_size": None}) for entry in resolved[len(self.datasets) :]]
        return resolved[: len(self.datasets)], held_out

    def benchmarks(self) -> list[DatasetConfig]:
        """The sources under `decontaminate`, each with a name and with only the keys that say how it is read."""
        inherited = {key: getattr(self, key) for key in BENCHMARK_KEYS & SharedOptions.model_fields.keys()}
        resolved: list[DatasetConfig] = []
        for entry in self.decontaminate:
            name = _free_name(_default_name(entry) if entry.paths else "benchmark", {each.name for each in resolved})
            own = {key: getattr(entry, key) for key in BENCHMARK_KEYS & entry.model_fields_set}
            resolved.append(DatasetConfig.parse(inherited | {"name": name} | own))
        return resolved

    @field_validator("stage", mode="before", json_schema_input_type=Literal[SPELLINGS])
    @classmethod
    def _stage_spellings(cls, stage: Any) -> Any:
        return stage_spelt(stage)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if refusal := next(refusals(self), None):
            raise ValueError(refusal)
        return self


def _default_name(entry: DatasetConfig) -> str:
    steps = PurePath(entry.paths[0].split("?")[0]).parts if entry.paths else ()
    stems = [step.split(".")[0] for step in steps if not set(step) & set("*[/")]
    return next((stem for stem in reversed(stems) if stem), "rows")


def _free_name(name: str, taken: set[str | None]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
