"""What every importer works with: their keys, each to be accounted for, and our recipe in the making."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from tuning_data.config.dataset import OWN_OR_CHATML
from tuning_data.errors import ConfigError, show, suggest

NUMBER = (int, float)
_OWN_OR_CHATML = (
    "For {}, the model's own chat template is used, and ChatML if it has none; "
    "set `data.chat_template: chatml` to use it either way."
)
_OWN_TEMPLATE = "The model's own chat template is used in place of {}; set `data.chat_template` for another."
OWN_TRUNCATION = "A long conversation is cut after its last whole reply, and a prompt is never shortened."
OWN_SPLIT = "Evaluation rows are chosen by content, so copies of a row stay on one side."
OWN_PACKING = "Packs are filled best-fit over the whole dataset, and their documents do not attend to each other."

# Arguments of the Transformers trainers that these tools pass on under the same name.
TRAINER_KEYS = (
    *("output_dir", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "num_train_epochs", "max_steps", "lr_scheduler_type", "warmup_steps", "weight_decay", "optim"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "bf16", "fp16", "tf32", "seed", "use_cpu"),
    *("logging_steps", "logging_strategy", "save_steps", "save_strategy", "save_total_limit", "save_only_model"),
    *("eval_steps", "eval_strategy", "report_to", "run_name", "ddp_timeout", "dataloader_num_workers", "deepspeed"),
    *("resume_from_checkpoint", "neftune_noise_alpha", "load_best_model_at_end", "disable_tqdm"),
)


class Keys:
    """A mapping whose keys are crossed off as they are read."""

    def __init__(self, keys: Any, place: str) -> None:
        if not isinstance(keys, Mapping):
            raise ConfigError(f"{place}: expected keys and values, got {show(keys)}.")
        self._keys, self.place = {str(key): value for key, value in keys.items()}, place
        self._asked: set[str] = set()

    def take(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        self._asked.add(key)
        value = self._keys.pop(key, None)
        if value is not None and not isinstance(value, kind):
            names = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,)))
            raise ConfigError(f"{self.place}: `{key}` must be of type {names}, not {show(value)}.")
        return default if value is None else value

    def need(self, key: str, kind: type | tuple[type, ...]) -> Any:
        if self._keys.get(key) in (None, "", []):
            raise ConfigError(f"{self.place}: `{key}` is required.")
        return self.take(key, kind)

    def choose(self, key: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        value = self.take(key, (str, bool, int), default)
        if value is not None and value not in options:
            self.refuse(f"{key}: {value}", f"Choose from: {', '.join(map(str, options))}.")
        return options.get(value)

    def section(self, key: str) -> "Keys":
        return Keys(self.take(key, dict, {}), f"{self.place}, {key}")

    def sections(self, key: str) -> list["Keys"]:
        entries = self.take(key, (list, dict), [])
        entries = entries if isinstance(entries, list) else [entries]
        return [Keys(entry, f"{self.place}, {key}.{number}") for number, entry in enumerate(entries)]

    def drop(self, *keys: str) -> None:
        """For keys that cannot change the data, such as how their tool batches its own work."""
        for key in keys:
            self.take(key, object)

    def only(self, **harmless: Any) -> None:
        """For keys that we support at one value alone."""
        for key, value in harmless.items():
            if (given := self.take(key, object, value)) != value and (given or value is not None):
                self.refuse(key, f"Remove it{'' if value is None else f', or set it to {json.dumps(value)}'}.")

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise ConfigError(f"{self.place}: `{what}` is not supported. {remedy}")

    def put(self, key: str, value: Any) -> None:
        self._keys[key] = value

    def unread(self) -> dict[str, Any]:
        return dict(self._keys)

    def rest(self) -> list[str]:
        return [key for key, value in self._keys.items() if value is not None]

    def finish(self) -> None:
        """For sections that hold data keys only."""
        for key in self.rest():
            self.refuse(key, f"Remove it. {suggest(key, self._asked)}")


@dataclass
class Draft:
    """The recipe that an importer fills in, and its notes on where that differs from the original."""

    folder: Path
    model: dict[str, Any] = field(default_factory=dict)
    tokenizer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    trainer: str | None = None
    notes: list[str] = field(default_factory=list)

    def add_tokens(self, tokens: list[Any]) -> None:
        self.tokenizer["add_tokens"] = [*self.tokenizer.get("add_tokens", ()), *tokens]

    def template_named(self, name: str, what: str) -> str | None:
        """Our `chat_template` for one of their built-in templates. `what` is how their config asked for it."""
        is_chatml = name.removeprefix("tokenizer_default_fallback_") == "chatml"
        self.notes.append((_OWN_OR_CHATML if is_chatml else _OWN_TEMPLATE).format(what))
        return OWN_OR_CHATML if is_chatml else None

    def carry_trainer_keys(self, theirs: Keys, **renamed: str) -> None:
        """`renamed` maps their names to ours."""
        usual = {
            "warmup_ratio": "warmup_steps",
            "gradient_checkpointing": "activation_checkpointing",
            "evaluation_strategy": "eval_strategy",
        }
        carry(theirs, self.training, **dict(zip(TRAINER_KEYS, TRAINER_KEYS)) | usual | renamed)
        if self.training.get("bf16") == "auto":
            del self.training["bf16"]

    def keys(self) -> dict[str, Any]:
        sections = {"model": self.model, "tokenizer": self.tokenizer, "data": self.data, "training": self.training}
        for name in ("datasets", "eval_datasets"):
            self.data[name] = [_given(entry) for entry in self.data.pop(name, ())] or None
        keys = {name: _given(section) for name, section in sections.items() if name == "data" or _given(section)}
        return keys | _given({"trainer": self.trainer})


def carry(theirs: Keys, ours: dict[str, Any], /, **names: str) -> None:
    for their_name, our_name in names.items():
        if (value := theirs.take(their_name, object)) is not None:
            ours[our_name] = value


def spread(size: float, entries: list[dict[str, Any]]) -> None:
    """An evaluation size that was meant for all datasets merged."""
    for number, entry in enumerate(entries if size else ()):
        entry["eval_size"] = size if size < 1 else (size + len(entries) - 1 - number) // len(entries)


def rendered(to: str, *pieces: str) -> dict[str, Any]:
    """A handler that writes a column from Jinja."""
    return {"name": "template", "to": to, "template": "".join(pieces)}


def column(name: str) -> str:
    """A Jinja expression."""
    return f"row[{json.dumps(name, ensure_ascii=False)}]"


def optional(name: str) -> str:
    return f"row.get({json.dumps(name)})"


def literal(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if "{" in text or "\r" in text else text


def _given(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None and value != {} and value != []}
