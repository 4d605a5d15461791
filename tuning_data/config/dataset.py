"""One entry of `datasets`, and the options that it inherits from the recipe."""

import codecs
import difflib
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StrictBool, field_validator, model_serializer
from pydantic.json_schema import SkipJsonSchema

from tuning_data.config.effects import IS_A_NAME, Affects, keys_that_affect
from tuning_data.config.section import PathText, Section, listed
from tuning_data.errors import show, suggest

Format = Literal[
    "auto", "text", "messages", "sharegpt", "alpaca", "prompt_completion", "segments", "pretokenized", "preference"
]
FileType = Literal["json", "csv", "text", "parquet", "arrow"]
Handlers = Annotated[list[str | dict[str, Any] | SkipJsonSchema[Callable[..., Any]]], BeforeValidator(listed)]
NonEmptyText = Annotated[str, Field(min_length=1)]
Paths = Annotated[list[PathText], BeforeValidator(listed, json_schema_input_type=str | list[str])]

# The names that `chat_template` takes.
CHATML, OWN_OR_CHATML = "chatml", "own_or_chatml"
# The values of `split_by` that name no column.
BY_ROW, BY_PROMPT = "row", "prompt"

ROLES = ("system", "developer", "user", "assistant", "tool", "function_call")
COLUMNS = (
    *("text", "messages", "prompt", "completion", "instruction", "input", "output", "history", "system", "tools"),
    *("chosen", "rejected", "label", "margin", "segments", "chat_template_kwargs", "images", "videos", "audios"),
    *("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths"),
    *("position_ids", "chosen_ids", "rejected_ids", "documents"),
)
MESSAGE_KEYS = ("role", "content", "reasoning_content", "train")
COLUMN_ALIASES = {
    "conversations": "messages",
    "conversation": "messages",
    "response": "completion",
    "functions": "tools",
    "toolConfig": "tools",
    "systemInstruction": "system",
    "kto_tag": "label",
    "chosen_input_ids": "chosen_ids",
    "rejected_input_ids": "rejected_ids",
    "image": "images",
    "video": "videos",
    "audio": "audios",
}


class SharedOptions(Section):
    """Options that hold for every dataset, unless a dataset sets its own."""

    max_length: Annotated[int, Field(ge=2, lt=2**31), Affects.PLAN] = 2048
    min_length: Annotated[PositiveInt | None, Affects.PLAN] = None
    overflow: Annotated[Literal["truncate", "drop", "error", "split"], Affects.PLAN] = "truncate"
    train_on: Annotated[Literal["assistant", "last", "all"], Affects.TOKENS] = "assistant"
    chat_template: Annotated[PathText | None, Affects.TOKENS, IS_A_NAME] = None
    chat_template_kwargs: Annotated[dict[str, Any], Affects.TOKENS] = {}
    default_system: Annotated[str | None, Affects.TOKENS] = None
    reasoning: Annotated[Literal["keep", "drop", "context"], Affects.TOKENS] = "keep"
    control_tokens: Annotated[Literal["text", "keep"], Affects.TOKENS] = "text"
    response_template: Annotated[NonEmptyText | None, Affects.TOKENS] = None
    instruction_template: Annotated[NonEmptyText | None, Affects.TOKENS] = None
    eval_size: Annotated[float | None, Affects.PLAN] = None
    split_by: Annotated[NonEmptyText, Affects.PLAN] = BY_ROW
    deduplicate: Annotated[bool, Affects.PLAN] = False
    on_bad_row: Annotated[Literal["error", "skip"], Affects.SERVING] = "error"
    encoding: Annotated[str, Affects.SOURCE] = "utf-8"
    media_dir: Annotated[PathText | None, Affects.TOKENS, IS_A_NAME] = None
    trust_remote_code: Annotated[StrictBool, Affects.MACHINE] = False

    @field_validator("eval_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        if size < 0 or (size >= 1 and size != int(size)):
            raise ValueError(f"Give a fraction below 1 or a whole number of rows, not {size}.")
        return size

    @field_validator("split_by")
    @classmethod
    def _word_or_column(cls, name: str) -> str:
        return word if (word := name.strip().lower()) in (BY_ROW, BY_PROMPT) else name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"Unknown encoding {show(encoding)}. Usual ones are utf-8, utf-16 and cp1252.") from None


class DatasetConfig(SharedOptions):
    """One entry of `datasets` or `eval_datasets`.

    >>> faq = DatasetConfig(path="faq.csv", columns={"instruction": "Asked", "output": "Reply"}, weight=3)
    >>> config = DataConfig(datasets=[faq, "chats.jsonl"])
    >>> [dataset.weight for dataset in config.datasets]
    [3.0, None]
    """

    path: Annotated[Any, Affects.SOURCE, IS_A_NAME]
    name: Annotated[str | None, Affects.PLAN, IS_A_NAME] = None
    format: Annotated[Format, Affects.TOKENS] = "auto"
    columns: Annotated[dict[str, str | None], Affects.TOKENS] = {}
    roles: Annotated[dict[str, str], Affects.TOKENS] = {}
    handlers: Annotated[Handlers, Affects.TOKENS, IS_A_NAME] = []
    weight: Annotated[PositiveFloat | None, Affects.PLAN] = None
    max_samples: Annotated[PositiveInt | None, Affects.PLAN] = None
    num_samples: Annotated[PositiveInt | None, Affects.PLAN] = None
    repeats: Annotated[PositiveFloat | None, Affects.PLAN] = None
    subsample: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Affects.PLAN] = None
    subsample_by: Annotated[Literal["documents", "rows"], Affects.PLAN] = "documents"
    file_type: Annotated[FileType | None, Affects.SOURCE] = None
    delimiter: Annotated[Annotated[str, Field(min_length=1, max_length=1)] | None, Affects.SOURCE] = None
    quoted: Annotated[bool, Affects.SOURCE] = True
    document: Annotated[Literal["line", "paragraph", "file"] | None, Affects.SOURCE] = None
    hub: Annotated[Literal["huggingface", "modelscope"] | None, Affects.SOURCE] = None
    subset: Annotated[str | None, Affects.SOURCE] = None
    split: Annotated[str | None, Affects.SOURCE] = None
    revision: Annotated[str | None, Affects.SOURCE] = None
    data_dir: Annotated[str | None, Affects.SOURCE] = None
    data_files: Annotated[Paths | None, Affects.SOURCE] = None
    token: Annotated[str | None, Affects.MACHINE] = Field(default=None, repr=False)

    @property
    def paths(self) -> list[str]:
        """The places to read: none when the rows were passed from Python."""
        return [path for path in listed(self.path) if isinstance(path, str)]

    @property
    def split_length(self) -> int | None:
        """The length that conversations are split to fit. Unlike other cuts, a split changes what is tokenized."""
        return self.max_length if self.overflow == "split" else None

    @field_validator("path")
    @classmethod
    def _places_or_rows(cls, path: Any) -> Any:
        items = listed(path)
        if all(isinstance(item, str | os.PathLike) and item != "" for item in items) and items:
            return [os.fspath(item) for item in items] if isinstance(path, list | tuple) else os.fspath(path)
        if isinstance(path, list | tuple) and all(isinstance(row, Mapping) for row in items):
            return items
        if type(path).__module__ != "builtins":
            import datasets

            if isinstance(path, datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset):
                return path
        raise ValueError(f"Give a path, a list of paths, a list of rows or a `datasets.Dataset`, not {show(path)}.")

    @field_validator("columns")
    @classmethod
    def _our_columns(cls, columns: dict[str, str | None]) -> dict[str, str | None]:
        columns = {COLUMN_ALIASES.get(ours, ours): theirs for ours, theirs in columns.items()}
        for ours, theirs in columns.items():
            if ours not in (*COLUMNS, *MESSAGE_KEYS) and (theirs or _is_misspelt(ours)):  # any name may be null
                raise ValueError(f"{show(ours)} is not one of our names; write `ours: yours`. {suggest(ours, COLUMNS)}")
        return columns

    @field_validator("roles", mode="before")
    @classmethod
    def _roles_to_ours(cls, roles: Any) -> Any:
        """Accept both `yours: ours` and, like `columns`, `ours: yours`."""
        if not isinstance(roles, Mapping):
            return roles
        to_ours = {}
        for key, value in roles.items():
            if value in ROLES:
                to_ours[str(key)] = value
            elif key in ROLES:
                to_ours |= {str(theirs): key for theirs in listed(value)}
            else:
                raise ValueError(
                    f"{show(key)} is mapped to the unknown role {show(value)}. {suggest(str(value), ROLES)}"
                )
        return to_ours

    @model_serializer(mode="wrap")
    def _without_inherited(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        # A dumped default would override the recipe's own value when it is read back.
        inherited = SharedOptions.model_fields.keys() - self.model_fields_set
        return {key: value for key, value in serialize(self).items() if key not in inherited}


# The keys of an entry under `decontaminate` that have an effect.
BENCHMARK_KEYS = {
    *keys_that_affect(DatasetConfig, Affects.SOURCE, Affects.MACHINE),
    *("name", "handlers", "max_samples", "on_bad_row"),
}


def _is_misspelt(name: str) -> bool:
    """Unlike `sytem`, a longer or shorter word such as `inputs` may well be a column of its own."""
    nearest = difflib.get_close_matches(name, COLUMNS, n=1, cutoff=0.9)
    return any(not (name.startswith(ours) or ours.startswith(name)) for ours in nearest)
