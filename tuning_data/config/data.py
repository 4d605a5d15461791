"""The `data` section of a recipe."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from tuning_data.config.dataset import DatasetConfig, SharedOptions
from tuning_data.config.section import PathText, listed
from tuning_data.config.ul2 import UL2Config
from tuning_data.errors import show

Stage = Literal["pt", "sft", "rm", "dpo", "kto", "prompt", "ul2"]
StopRule = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"]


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
    """What to read and how to turn it into batches."""

    stage: Stage = "sft"
    datasets: Datasets = []
    eval_datasets: Datasets = []
    dataset_dir: PathText | None = None
    merge_eval: bool = False
    encoder_decoder: bool | None = None
    packing: bool | None = None
    pack_documents: Literal["join", "best_fit"] = "join"
    isolate_documents: bool = True
    bos_every_row: bool = False
    overlap: NonNegativeInt = 0
    ul2: UL2Config = UL2Config()
    batch_tokens: PositiveInt | None = None
    mix: Literal["concat", "interleave"] | None = None
    mix_by: Literal["rows", "tokens", "trained_tokens"] = "rows"
    stop: StopRule = "first_exhausted"
    streaming: bool = False
    buffer_size: PositiveInt = 16384
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    num_workers: NonNegativeInt | None = None
    executor: Literal["local", "ray"] = "local"
    cache_dir: PathText | None = None
    tokenized_path: Annotated[PathText, Field(min_length=1)] | None = None
    rebuild: bool = False

    @property
    def packs(self) -> bool:
        return self.stage in ("pt", "ul2") if self.packing is None else self.packing

    @property
    def interleaves(self) -> bool:
        weighted = any(dataset.weight is not None for dataset in self.datasets)
        return weighted if self.mix is None else self.mix == "interleave"

    def resolved(self) -> tuple[list[DatasetConfig], list[DatasetConfig]]:
        """The training and the evaluation datasets, each with a name of its own and the shared options filled in."""
        entries = [*self.datasets, *self.eval_datasets]
        taken = {entry.name for entry in entries}
        resolved = []
        for entry in entries:
            name = entry.name or _free_name(_default_name(entry), taken)
            taken.add(name)
            inherited = {key: getattr(self, key) for key in SharedOptions.model_fields.keys() - entry.model_fields_set}
            resolved.append(entry.model_copy(update={**inherited, "name": name}))
        held_out = [entry.model_copy(update={"eval_size": None}) for entry in resolved[len(self.datasets) :]]
        return resolved[: len(self.datasets)], held_out

    @field_validator("stage", mode="before", json_schema_input_type=Literal[Stage, "ppo", "grpo", "rloo"])
    @classmethod
    def _stage_spellings(cls, stage: Any) -> Any:
        return "prompt" if stage in ("ppo", "grpo", "rloo") else stage

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for holds, problem in self._rules():
            if not holds:
                raise ValueError(problem)
        return self

    def _rules(self) -> list[tuple[object, str]]:
        train, evaluation = self.resolved()
        everything = train + evaluation
        ((name, uses),) = Counter(entry.name for entry in everything).most_common(1) or [("", 1)]
        shortest = min((entry.max_length for entry in everything), default=self.max_length)
        longest = max((entry.max_length for entry in train), default=0)
        shapes_documents = self.overlap or self.bos_every_row or not self.isolate_documents
        return [
            (self.datasets or self.tokenized_path, "Give `datasets`, or the `tokenized_path` of an earlier run."),
            (uses == 1, f"Two datasets are named {show(name)}. Give each its own `name`."),
            (
                self.interleaves or all(entry.weight is None for entry in train),
                "`weight` has no effect with `mix: concat`. Remove one of them.",
            ),
            (
                all(entry.weight is None and not entry.eval_size for entry in self.eval_datasets),
                "`weight` and `eval_size` have no meaning under `eval_datasets`. Remove them.",
            ),
            (
                all(entry.response_template or not entry.instruction_template for entry in everything),
                "`instruction_template` needs a `response_template`.",
            ),
            (
                not self.packs or self.stage in ("pt", "sft", "ul2"),
                f"Rows of stage {self.stage} cannot be packed. Remove `packing`.",
            ),
            (
                not self.batch_tokens or (self.stage in ("pt", "sft") and not self.streaming),
                "`batch_tokens` serves the stages pt and sft without `streaming`. Remove it, or use `packing`.",
            ),
            (
                not self.batch_tokens or self.batch_tokens >= longest,
                f"`batch_tokens` must hold the longest row. Raise it to {longest}, or lower `max_length`.",
            ),
            (
                not shapes_documents or self.stage == "pt",
                "`overlap`, `bos_every_row` and `isolate_documents` serve stage pt only. Remove them.",
            ),
            (
                not any(entry.num_samples and entry.repeats for entry in everything),
                "`num_samples` and `repeats` both set a dataset's size. Remove one.",
            ),
            (
                self.stage == "sft" or not any(entry.response_template for entry in everything),
                "`response_template` masks text in stage sft only. Change `stage`, or remove it.",
            ),
            (self.ul2 == UL2Config() or self.stage == "ul2", "The `ul2` options serve stage ul2 only. Remove them."),
            (
                not self.encoder_decoder or self.stage in ("sft", "ul2"),
                f"Stage {self.stage} has no layout for encoder-decoder models. Use sft or ul2.",
            ),
            (
                not self.streaming
                or self.tokenized_path
                or not any(entry.num_samples or entry.repeats or entry.deduplicate for entry in train),
                "A stream cannot honour `num_samples`, `repeats` or `deduplicate`. Remove them, or `streaming`.",
            ),
            (
                self.overlap + self.bos_every_row < shortest,
                f"`overlap` leaves no room for new tokens in a row of {shortest}. Lower it.",
            ),
        ]


def _default_name(entry: DatasetConfig) -> str:
    steps = PurePath(entry.paths[0].split("?")[0]).parts if entry.paths else ()
    stems = [step.split(".")[0] for step in steps if not set(step) & set("*[/")]
    return next((stem for stem in reversed(stems) if stem), "rows")


def _free_name(name: str, taken: set[str | None]) -> str:
    candidates = (name if number == 1 else f"{name}_{number}" for number in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
