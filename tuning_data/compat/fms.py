"""fms-hf-tuning's `data_config`, and its flags with or without one."""

import base64
import os
import re
from typing import Any

from tuning_data.compat.draft import OWN_PACKING, OWN_SPLIT, Draft, column, literal, rendered
from tuning_data.compat.keys import NUMBER, Keys, carry
from tuning_data.compat.trainer_keys import carry_model_keys, carry_trainer_keys
from tuning_data.config.recipe import read_keys
from tuning_data.errors import ConfigError

NAME = "fms-hf-tuning"

_BUILDERS = {"json": "json", "csv": "csv", "text": "text", "parquet": "parquet", "arrow": "arrow"}
_OLDER_NAMES = {
    "tokenize_and_apply_instruction_masking": "tokenize_and_apply_input_masking",
    "apply_dataset_formatting": "add_tokenizer_eos_token",
    "skip_large_text": "skip_samples_with_large_columns",
    "retain_columns": "select_columns",
}
_UNREAD = ("input", "system", "tools", "history")
_ONE_EOS = "Every text ends with one EOS, and a long text with no `response_template` is split, not truncated."


def recognises(keys: dict[str, Any]) -> bool:
    entries = keys.get("datasets")
    has_paths = isinstance(entries, list) and any(
        isinstance(entry, dict) and "data_paths" in entry for entry in entries
    )
    return has_paths or bool(keys.keys() & {"dataprocessor", "training_data_path", "data_config_path"})


def translate_data(theirs: Keys, draft: Draft) -> None:
    data = draft.data
    data |= {
        "stage": "sft",
        "max_length": theirs.take("max_seq_length", int, 4096),
        "datasets": [],
        "eval_datasets": [],
    }
    carry(theirs, data, packing="packing")
    for key in ("chat_template", "response_template", "instruction_template"):
        data[key] = _unescaped(theirs.take(key, str, "")) or None
    if path := theirs.take("data_config_path", str):
        theirs.only(training_data_path=None, validation_data_path=None)
        _data_config(Keys(read_keys(path), path), draft)
        field = theirs.take("dataset_text_field", str)
        for entry in (*data["datasets"], *data["eval_datasets"]):
            entry |= {"format": "text", "columns": {"text": field}} if field and "format" not in entry else {}
    elif "training_data_path" in theirs.unread():
        _flags(theirs, draft)
    else:
        _data_config(theirs, draft)
    if data.get("packing"):
        draft.notes.append(OWN_PACKING)
    if data["response_template"]:
        draft.notes.append(
            "The response and instruction markers are searched for in the text and not in the token ids, also under "
            "packing; conversations are masked by their chat template."
        )
    theirs.only(do_dataprocessing_only=False)
    tokens = theirs.take("add_special_tokens", (list, str), [])
    draft.add_tokens(tokens if isinstance(tokens, list) else tokens.split())
    carry(theirs, draft.tokenizer, tokenizer_name_or_path="name_or_path")


def translate_training(theirs: Keys, draft: Draft) -> None:
    carry(theirs, draft.model, torch_dtype="dtype")
    if (method := theirs.take("peft_method", object)) == "lora":
        draft.model |= {"use_peft": True, "lora_r": theirs.take("r", int, 8)}
        carry(theirs, draft.model, target_modules="lora_target_modules")
    elif method and str(method).lower() != "none":
        draft.trains_every_layer(f"peft_method: {method}")
    carry_model_keys(theirs, draft)
    carry_trainer_keys(theirs, draft)


def _unescaped(text: str) -> str:
    escapes = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
    return re.sub(r"\\([ntr\\])", lambda escape: escapes[escape[1]], text)


def _flags(theirs: Keys, draft: Draft) -> None:
    text_field, formatter = theirs.take("dataset_text_field", str), theirs.take("data_formatter_template", str)
    conversation, images = theirs.take("dataset_conversation_field", str), theirs.take("dataset_image_field", str)
    layout: dict[str, Any]
    if images:
        layout = {"format": "messages", "columns": {"messages": text_field or "messages", "images": images}}
    elif draft.data["instruction_template"] and (conversation or not (text_field or formatter)):
        layout = {"format": "messages", "columns": {"messages": conversation or "messages"}}
    elif formatter:
        layout = {"format": "text", "handlers": [rendered("text", _jinja(_unescaped(formatter)))]}
    elif text_field:
        layout = {"format": "text", "columns": {"text": text_field}}
    else:  # rows of token ids have no `input`, and are read as they are
        handlers = [
            handler | {"template": f"{{% if 'input_ids' not in row %}}{handler['template']}{{% endif %}}"}
            for handler in _joined("input", "output")
        ]
        layout = {
            "handlers": handlers,
            "columns": dict.fromkeys(("messages", "instruction", *_UNREAD)),
        }
    if layout.get("format") == "text":
        draft.notes.append(_ONE_EOS)
    draft.data["datasets"].append({"path": theirs.need("training_data_path", (str, list)), **layout})
    if path := theirs.take("validation_data_path", (str, list)):
        draft.data["eval_datasets"].append({"path": path, **layout})


def _data_config(theirs: Keys, draft: Draft) -> None:
    data, processor = draft.data, theirs.section("dataprocessor")
    if (kind := processor.take("type", str, "default")) != "default":
        processor.refuse(
            f"type: {kind}", "Online data mixing is not offered; give the datasets fixed `sampling` weights."
        )
    carry(processor, data, seed="seed", streaming="streaming")
    stop = processor.take("sampling_stopping_strategy", str, "all_exhausted")
    data["chat_template"] = _chat_template(processor) or data["chat_template"]
    processor.finish()
    for entry in theirs.sections("datasets"):
        _dataset(entry, draft)
    if any(entry.get("weight") for entry in data["datasets"]):
        if not all(entry.get("weight") for entry in data["datasets"]):
            theirs.refuse("sampling", "Give it to every dataset that trains, or to none.")
        data["stop"] = stop
    if sum(bool(entry.get("eval_size")) for entry in data["datasets"]) + len(data["eval_datasets"]) > 1:
        data["merge_eval"] = True


def _chat_template(processor: Keys) -> str | None:
    text, path, encoded = (
        processor.take(key, str) for key in ("chat_template", "chat_template_path", "chat_template_base64")
    )
    if sum(map(bool, (text, path, encoded))) > 1:
        processor.refuse("chat_template", "Give it in one of the three ways only.")
    if encoded:
        try:
            text = base64.b64decode("".join(encoded.split()), validate=True).decode()
        except ValueError as error:
            raise ConfigError(
                f"{processor.place}: `chat_template_base64` is not base64 of UTF-8 text ({error}). Encode it again."
            ) from None
    # Their templates may be given the whole row in place of its messages.
    return re.sub(r"""messages\[['"]messages['"]\]""", "messages", text) if text else path and os.path.expandvars(path)


def _dataset(theirs: Keys, draft: Draft) -> None:
    paths = theirs.need("data_paths", (list, str))
    entry = {
        "name": theirs.take("name", str),
        "path": paths[0] if len(paths) == 1 else paths,
        "file_type": theirs.choose("builder", _BUILDERS),
        "split": theirs.take("dataset_split_name", str),
        "handlers": [],
    }
    for handler in theirs.sections("data_handlers"):
        _handler(handler, entry, draft)
    weight, split = theirs.take("sampling", NUMBER), theirs.section("split")
    train, validation = (split.take(key, NUMBER, 0) for key in ("train", "validation")) if split.unread() else (1, 0)
    if min(train, validation) < 0 or not 0 < train + validation <= 1 + 1e-9:
        theirs.refuse("split", "Its shares must add up to more than 0 and at most 1.")
    theirs.drop("shuffle")
    split.finish()
    theirs.finish()
    entry["subsample"] = round(train + validation, 9) if train + validation < 1 - 1e-9 else None
    if train and validation:
        entry["eval_size"] = round(validation / (train + validation), 9)
        draft.notes.append(OWN_SPLIT)
    draft.data["datasets" if train else "eval_datasets"].append(entry | {"weight": (train and weight) or None})


def _handler(theirs: Keys, entry: dict[str, Any], draft: Draft) -> None:
    """Those that tokenize become the entry's format, and the rest become handlers of ours."""
    name = theirs.need("name", str)
    outer = theirs.section("arguments")
    outer.drop("remove_columns", "batched", "batch_size", "num_proc")
    arguments = Keys(outer.take("fn_kwargs", dict, {}) | outer.unread(), f"{theirs.place} ({name})")
    theirs.finish()
    handlers, is_tokenized = entry["handlers"], entry.get("format") == "prompt_completion"

    def argument(*spellings: str, default: str | None = None) -> Any:
        values = [arguments.take(spelling, (str, int, list, dict)) for spelling in spellings]
        given = [value for value in (*values, default) if value is not None]
        return given[0] if given else arguments.need(spellings[0], str)

    def is_text(name: str) -> None:
        entry.update(format="text", columns={"text": name})
        draft.notes.append(_ONE_EOS)

    def is_exchange(prompt_and_completion: list[dict[str, Any]]) -> None:
        handlers.extend(prompt_and_completion)
        entry.update(format="prompt_completion", columns=dict.fromkeys(_UNREAD))

    match _OLDER_NAMES.get(name, name):
        case "tokenize_and_apply_input_masking":
            is_exchange(
                _joined(
                    argument("input_column_name", "input_field_name"),
                    argument("output_column_name", "output_field_name"),
                )
            )
            arguments.only(add_eos_token=True, tokenizer_kwargs={})
        case "tokenize":
            text = column(argument("text_column_name", "dataset_text_field"))
            is_exchange([rendered("completion", f"{{{{ {text} }}}}"), rendered("prompt", "")])
            length = arguments.take("max_length", int)
            entry["max_length"] = length if arguments.take("truncation", (bool, str), True) else None
            arguments.only(tokenizer_kwargs={})
            draft.notes.append("`tokenize` ends each text with one EOS.")
        case "apply_custom_jinja_template" | "apply_custom_data_formatting_template":
            target = argument("formatted_text_column_name", "dataset_text_field", "text_column_name")
            handlers.append(rendered(target, _jinja(arguments.need("template", str), plain="formatting" in name)))
            arguments.only(add_eos_token=True)
            is_text(target)
        case "add_tokenizer_eos_token":
            is_text(argument("text_column_name", "dataset_text_field"))
        case "apply_tokenizer_chat_template" | "tokenize_and_apply_chat_template_with_masking":
            conversation = argument("conversation_column_name", "conversation_column", default="messages")
            entry.update(format="messages", columns={"messages": conversation} if conversation != "messages" else {})
            entry["max_length"] = arguments.take("max_seq_length", int)
            arguments.drop("formatted_text_column_name")
            draft.notes.append("Conversations train their replies only, as the chat template delimits them.")
        case "prepare_multimodal_data_processor":
            fields = arguments.section("fields_name")
            entry.update(
                format="messages",
                columns={
                    "messages": fields.need("dataset_text_field", str),
                    "images": fields.need("dataset_image_field", str),
                },
            )
            arguments.only(processor_kwargs={})
        case "duplicate_columns":
            source, target = argument("existing_column_name", "old_column"), argument("new_column_name", "new_column")
            if not (is_tokenized and (source, target) == ("input_ids", "labels")):
                handlers.append({"name": "duplicate_column", "column": source, "to": target})
        case "skip_samples_with_large_columns":
            measured, limit = argument("column_name"), argument("max_allowed_length", "max_length")
            if measured in ("input_ids", "labels") and "format" in entry:
                entry.update(max_length=limit, overflow="drop")
            else:
                handlers.append({"name": "filter_length", "column": measured, "max": limit})
        case "rename_columns":
            handlers.append({"name": "rename_columns", "columns": arguments.need("column_mapping", dict)})
        case "select_columns" | "remove_columns" as kind:
            if "format" not in entry:  # afterwards, it would name their token columns
                handlers.append({"name": kind, "columns": argument("column_names", "columns")})
            arguments.drop("column_names", "columns")
        case _:
            handlers.append({**arguments.unread(), "name": name})
            draft.notes.append(f"`{name}` is taken for a handler of your own; register it with @register_handler.")
            return
    arguments.finish()


def _joined(source: str, target: str) -> list[dict[str, Any]]:
    """One space joins the two, unless either has white space at the seam."""
    spaces = '(" ", "\\t", "\\n")'
    has_space = f"({column(source)} | string).endswith({spaces}) or ({column(target)} | string).startswith({spaces})"
    completion = rendered("completion", f'{{{{ "" if {has_space} else " " }}}}{{{{ {column(target)} }}}}')
    return [completion, rendered("prompt", f"{{{{ {column(source)} }}}}")]


def _jinja(template: str, *, plain: bool = False) -> str:
    """`{{a column}}` may have spaces, `element` is the row, and a `plain` template has no other syntax."""
    pieces = re.split(
        r"\{\{\s*([\w -]+?)\s*\}\}" if plain else r"\{\{\s*(\w+(?: (?!(?:if|or|and|is|in)\b)\w+){1,3})\}\}", template
    )
    text = "".join(
        f"{{{{ {column(piece)} }}}}" if at % 2 else literal(piece) if plain else piece
        for at, piece in enumerate(pieces)
    )
    return "{% set element = row %}" + text if "element" in text and not plain else text
