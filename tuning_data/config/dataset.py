"""One entry of `datasets`, and the options that it inherits from the recipe."""

import codecs
import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, StrictBool, field_validator, model_serializer
from pydantic.json_schema import SkipJsonSchema

from tuning_data.config.section import PathText, Section, listed
from tuning_data.errors import show, suggest

Format = Literal[
    "auto", "text", "messages", "sharegpt", "alpaca", "prompt_completion", "segments", "pretokenized", "preference"
]
FileType = Literal["json", "csv", "text", "parquet", "arrow"]

# The names that `chat_template` takes.
CHATML, OWN_OR_CHATML = "chatml", "own_or_chatml"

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
    "kto_tag": "label",
    "chosen_input_ids": "chosen_ids",
    "rejected_input_ids": "rejected_ids",
    "image": "images",
    "video": "videos",
    "audio": "audios",
}


class SharedOptions(Section):
    """Options that hold for every dataset, unless a dataset sets its own."""

    max_length: Annotated[int, Field(ge=2, lt=2**31)] = 2048
    overflow: Literal["truncate", "drop", "error"] = "truncate"
    train_on: Literal["assistant", "last", "all"] = "assistant"
    chat_template: PathText | None = None
    chat_template_kwargs: dict[str, Any] = {}
    default_system: str | None = None
    reasoning: Literal["keep", "drop"] = "keep"
    control_tokens: Literal["text", "keep"] = "text"
    response_template: Annotated[str, Field(min_length=1)] | None = None
    instruction_template: Annotated[str, Field(min_length=1)] | None = None
    eval_size: float | None = None
    deduplicate: bool = False
    on_bad_row: Literal["error", "skip"] = "error"
    encoding: str = "utf-8"
    media_dir: PathText | None = None
    trust_remote_code: StrictBool = False

    @field_validator("eval_size")
    @classmethod
    def _fraction_or_count(cls, size: float) -> float:
        if size < 0 or (size >= 1 and size != int(size)):
            raise ValueError(f"Give a fraction below 1 or a whole number of rows, not {size}.")
        return size

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"Unknown encoding {show(encoding)}. Usual ones are utf-8, utf-16 and cp1252.") from None


class DatasetConfig(SharedOptions):
    """One entry of `datasets` or `eval_datasets`."""

    path: Any
    name: str | None = None
    format: Format = "auto"
    columns: dict[str, str | None] = {}
    roles: dict[str, str] = {}
    handlers: Annotated[list[str | dict[str, Any] | SkipJsonSchema[Callable[..., Any]]], BeforeValidator(listed)] = []
    weight: Annotated[float, Field(gt=0)] | None = None
    max_samples: PositiveInt | None = None
    num_samples: PositiveInt | None = None
    repeats: Annotated[float, Field(gt=0)] | None = None
    subsample: Annotated[float, Field(gt=0, le=1)] | None = None
    subsample_by: Literal["documents", "rows"] = "documents"
    file_type: FileType | None = None
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    quoted: bool = True
    document: Literal["line", "paragraph", "file"] | None = None
    hub: Literal["huggingface", "modelscope"] | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    data_dir: str | None = None
    data_files: Annotated[list[PathText], BeforeValidator(listed, json_schema_input_type=str | list[str])] | None = None
    token: str | None = Field(default=None, repr=False)

    @property
    def paths(self) -> list[str]:
        """The places to read: none when the rows were passed from Python."""
        return [path for path in listed(self.path) if isinstance(path, str)]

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
        for ours in columns:
            if ours not in (*COLUMNS, *MESSAGE_KEYS):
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
