"""`tuning-data megatron`, with the flags of Megatron's `preprocess_data.py`."""

import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuning_data.cli.startup import importing
from tuning_data.errors import ConfigError, printable

if TYPE_CHECKING:
    from tuning_data.config import DatasetConfig
    from tuning_data.indexed.megatron_export import DocumentTokenizer

logger = logging.getLogger(__name__)


class TokenizerType(StrEnum):
    LLAMA2 = "Llama2Tokenizer"
    GPT_SENTENCEPIECE = "GPTSentencePieceTokenizer"
    SENTENCEPIECE = "SentencePieceTokenizer"
    HUGGING_FACE = "HuggingFaceTokenizer"


class InputFormat(StrEnum):
    JSONL = "jsonl"
    TEXT = "text"


def megatron(
    output_prefix: Annotated[str, typer.Option(help="Writes PREFIX_text_document.bin and .idx.")],
    more: Annotated[
        list[str] | None, typer.Argument(help="A recipe and its overrides, or more values for --json-keys or --merge.")
    ] = None,
    input: Annotated[str | None, typer.Option(help="A file, folder or glob, compressed or not.")] = None,
    input_format: Annotated[InputFormat | None, typer.Option(help="By default, as the name says; else text.")] = None,
    hf_dataset: Annotated[str | None, typer.Option(help="A Hub dataset, in place of --input.")] = None,
    hf_config: Annotated[str | None, typer.Option(help="Its subset.")] = None,
    hf_split: Annotated[str, typer.Option(help="Its split.")] = "train",
    hf_streaming: Annotated[bool, typer.Option("--hf-streaming", help="Read it without downloading it first.")] = False,
    text_field: Annotated[str, typer.Option(help="The column that holds the text.")] = "text",
    json_keys: Annotated[list[str] | None, typer.Option(help="Columns to write, each as PREFIX_KEY_document.")] = None,
    max_docs: Annotated[int, typer.Option(min=0, help="Stop after this many documents; 0 takes all.")] = 0,
    tokenizer_type: Annotated[TokenizerType, typer.Option(help="Llama2Tokenizer adds BOS.")] = TokenizerType.LLAMA2,
    tokenizer_model: Annotated[
        str | None, typer.Option(help="A SentencePiece .model, or a model's name or folder.")
    ] = None,
    append_eod: Annotated[bool, typer.Option("--append-eod", help="End each document with one EOS.")] = False,
    workers: Annotated[int, typer.Option(min=1, help="Processes that encode. The order is kept.")] = 1,
    log_every: Annotated[int, typer.Option("--log-every", "--log-interval", min=1, help="In documents.")] = 10000,
    merge: Annotated[list[str] | None, typer.Option(help="Prefixes to join into PREFIX.bin and .idx.")] = None,
) -> None:
    """Write text as Megatron's .bin and .idx files, or merge such pairs."""
    with importing():
        from tuning_data.config import DatasetConfig
        from tuning_data.indexed.megatron_export import write_pairs
        from tuning_data.read.sources import Source
        from tuning_data.store import megatron as files

    if merge:
        files.merge([files.prefix_at(path) or path for path in (*merge, *(more or ()))], output_prefix)
        print(printable(f"Wrote {output_prefix}.bin and .idx."))
        return
    if hf_dataset and input:
        logger.warning("Reading --hf-dataset, and not --input.")
    if hf_dataset:
        entries = [DatasetConfig(path=hf_dataset, name=hf_dataset, subset=hf_config, split=hf_split)]
    elif input:
        entries = [_file_entry(input, input_format)]
    elif more and not json_keys:
        (entries, model), more = _from_recipe(more[0], more[1:]), None
        if not tokenizer_model:
            tokenizer_type, tokenizer_model = TokenizerType.HUGGING_FACE, model
    else:
        raise ConfigError("Give --input, --hf-dataset, --merge or a recipe.")
    if more and not json_keys:
        raise ConfigError(
            f"Unexpected argument {more[0]!r}. To read several files, give --input a folder or a quoted glob."
        )
    if not tokenizer_model:
        raise ConfigError("Give --tokenizer-model.")

    keys = [*json_keys, *(more or ())] if json_keys else []
    names = {key: key for key in keys} or {text_field: "text"}
    prefixes = {column: f"{output_prefix}_{name}_document" for column, name in names.items()}
    parts = [part for entry in entries for part in Source.find(entry, download=not hf_streaming).parts()]
    written = write_pairs(
        parts,
        _tokenizer(tokenizer_type, tokenizer_model),
        prefixes,
        append_eod=append_eod,
        max_documents=max_docs or None,
        workers=workers,
        progress=_Progress(log_every),
    )
    for key, prefix in prefixes.items():
        counts = f"{written.documents[key]:,} documents, {written.tokens[key]:,} tokens"
        print(printable(f"Wrote {prefix}.bin and .idx: {counts}. Rows without text: {written.without_text[key]:,}."))
    for reason, count in written.report.slow_paths_of_note().items():
        logger.warning("%s of the rows were %s.", f"{count:,}", reason)
    if written.bad_rows.count:
        print(
            f"Skipped {written.bad_rows.count:,} bad lines. The first:",
            *written.bad_rows.messages,
            sep="\n  ",
            file=sys.stderr,
        )


def _file_entry(path: str, kind: InputFormat | None) -> "DatasetConfig":
    from tuning_data.config import DatasetConfig
    from tuning_data.read.files import FILE_TYPES, File

    if kind is None and Path(path).is_file() and File(path).suffix not in FILE_TYPES:
        kind = InputFormat.TEXT
    file_type = {InputFormat.JSONL: "json", InputFormat.TEXT: "text", None: None}[kind]
    return DatasetConfig.parse({"path": path, "name": path, "file_type": file_type, "document": "line"})


def _from_recipe(path: str, overrides: list[str]) -> tuple[list["DatasetConfig"], str | None]:
    """Its training datasets, and its model."""
    from tuning_data.compat import load_recipe
    from tuning_data.compat.registry import with_registry_names
    from tuning_data.config import DataConfig, DatasetConfig
    from tuning_data.config.effects import Affects, keys_that_affect

    recipe = load_recipe(path, overrides)
    entries = with_registry_names(recipe.data).resolved()[0]
    if any(entry.handlers or entry.weight or entry.max_samples or entry.columns for entry in entries):
        raise ConfigError(
            "This command writes whole files as they are. Remove handlers, weights, limits and `columns`."
        )
    shaping = {
        *keys_that_affect(DataConfig, Affects.TOKENS, Affects.PLAN),
        *keys_that_affect(DatasetConfig, Affects.TOKENS, Affects.PLAN),
    }
    changed = {key for section in (recipe.data, *recipe.data.datasets) for key in section.changed_keys()}
    if unused := sorted(changed & shaping - {"stage", "name"}):
        logger.warning("This command writes whole files as they are, so these keys are ignored: %s.", ", ".join(unused))
    return entries, recipe.model.get("model_name_or_path")


@importing()
def _tokenizer(kind: TokenizerType, model: str) -> "DocumentTokenizer":
    from tuning_data.indexed.megatron_export import DocumentTokenizer

    if kind != TokenizerType.HUGGING_FACE:
        return DocumentTokenizer.of_sentencepiece(Path(model), bos=kind == TokenizerType.LLAMA2)
    from transformers import AutoTokenizer

    from tuning_data.cli.loading import loading

    with loading("tokenizer", model):
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
    return DocumentTokenizer.of_tokenizer(tokenizer)


class _Progress:
    def __init__(self, every: int) -> None:
        self._every, self._shown = every, 0

    def __call__(self, documents: int) -> None:
        if documents // self._every > self._shown:
            self._shown = documents // self._every
            print(f"{documents:,} documents", file=sys.stderr)
