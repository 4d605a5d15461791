"""Handlers: plain functions that take a row and return a row, a list of rows, or `None` to drop it."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar, overload

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tuning_data.config.section import listed
from tuning_data.errors import BadRow, ConfigError, DataError, Dropped, show, suggest
from tuning_data.read.code_digest import VERSIONS, code_digest
from tuning_data.read.columns import as_structure, as_text, find_column, is_list_of_messages, plain_name, require_column
from tuning_data.read.shards import Record

_Function = Callable[..., Record | list[Record] | None]
HandlerFunction = TypeVar("HandlerFunction", bound=_Function)

_registry: dict[str, _Function] = {}


@overload
def register_handler(function: HandlerFunction, /) -> HandlerFunction: ...
@overload
def register_handler(
    function: str | None = None, /, *, name: str = ...
) -> Callable[[HandlerFunction], HandlerFunction]: ...
def register_handler(function: Any = None, /, *, name: str = "") -> Any:
    """Let recipes name a function, as `@register_handler` or `@register_handler("name")`.

    >>> @register_handler
    ... def only_language(row, *, language):
    ...     return row if row["language"] == language else None
    >>> rows = [{"text": "Good morning.", "language": "en"}, {"text": "Guten Morgen.", "language": "de"}]
    >>> dataset = {"path": rows, "handlers": [{"name": "only_language", "language": "en"}]}
    >>> DataModule({"datasets": [dataset]}, tokenizer).report.datasets["rows"].dropped
    {'handler only_language': 1}

    The function takes a row and the recipe's arguments, and also the tokenizer if it has a parameter `tokenizer`.
    It returns a row, a list of rows, or `None` to drop the row.
    """
    if not callable(function):
        return lambda decorated: register_handler(decorated, name=function or name)
    _registry[name or function.__name__] = function
    return function


@dataclass
class Handler:
    """One entry of a dataset's `handlers`: the function, with the arguments that the recipe gives it."""

    name: str
    function: _Function
    arguments: dict[str, Any]
    takes_tokenizer: bool

    @classmethod
    def from_entry(cls, entry: Any) -> "Handler":
        """An entry of `handlers`: a name, a function, or a mapping of `name` and the arguments."""
        arguments = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        if "name" not in arguments:
            raise ConfigError(f"The handler {show(entry)} needs a `name`, as in `{{name: append_eos, column: text}}`.")
        function = arguments.pop("name")
        name = getattr(function, "__name__", type(function).__name__) if callable(function) else str(function)
        if not callable(function):
            if name not in _registry:
                raise ConfigError(
                    f"Unknown handler {show(name)}. {suggest(name, _registry)} "
                    "Register your own with @register_handler; on the command line, load its file with --import."
                )
            function = _registry[name]
        signature = inspect.signature(function)
        takes_tokenizer = "tokenizer" in signature.parameters
        try:
            signature.bind({}, **arguments, **({"tokenizer": None} if takes_tokenizer else {}))
        except TypeError as error:
            takes = ", ".join(list(signature.parameters)[1:]) or "none"
            raise ConfigError(f"Handler {name!r}: {error}. Its arguments are: {takes}.") from None
        if function is template:
            _compile(str(arguments["template"]))
        return cls(name, function, arguments, takes_tokenizer)

    def digest(self, version: int = VERSIONS[-1]) -> str:
        """Our own handlers count by name, so that a saved folder outlives an upgrade or a move to another Python."""
        by_name = version > 1 and getattr(self.function, "__module__", None) == __name__
        return code_digest(self.name if by_name else self.function, self.arguments, version=version)

    def is_stored_as(self, stored: str) -> bool:
        return any(stored == self.digest(version) for version in reversed(VERSIONS))

    def mentions(self) -> str:
        """Its arguments and the constants in its code, which is where it names the keys that it reads."""
        is_ours = getattr(self.function, "__module__", None) == __name__
        code = None if is_ours else getattr(self.function, "__code__", None)
        constants = [each for each in code.co_consts if each != self.function.__doc__] if code else []
        return " ".join(map(str, [*self.arguments.values(), *constants]))

    def __call__(self, row: Record, tokenizer: Any) -> list[Record]:
        """The rows that it makes. Raises `Dropped` if there are none."""
        try:
            result = self.function(row, **self.arguments, **({"tokenizer": tokenizer} if self.takes_tokenizer else {}))
        except SystemExit as stop:  # no bad row, which `on_bad_row: skip` would keep skipped
            raise DataError(
                f"Handler {self.name!r} called sys.exit({show(stop.code)}). "
                "Have it return None to drop a row, or raise an exception for a bad one."
            ) from stop
        except Exception as error:
            cause = error if isinstance(error, BadRow) else f"{type(error).__name__}: {error}"
            remedy = "Fix the row or the handler."
            if isinstance(error, OSError):  # a service may come back, but the cache keeps a skipped row skipped
                remedy += " To try skipped rows again, run `tuning-data cache prune --all`."
            raise BadRow(f"handler {self.name!r} failed: {str(cause).rstrip('.')}. {remedy}") from error
        rows = result if isinstance(result, list) else [] if result is None else [result]
        for each in rows:
            if not isinstance(each, dict):
                what = f"a list that holds {show(each)}" if rows is result else show(result)
                raise BadRow(f"handler {self.name!r} must return a dict, a list of dicts or None, not {what}.")
        if not rows:
            raise Dropped(f"handler {self.name}")
        return rows


@register_handler
def rename_columns(row: Record, *, columns: Mapping[str, str]) -> Record:
    renamed = {require_column(row, old): new for old, new in columns.items()}
    if clashes := [new for new in renamed.values() if new in row and new not in renamed]:
        raise BadRow(f"the column {show(clashes[0])} exists already; remove it first")
    return {renamed.get(name, name): value for name, value in row.items()}


@register_handler
def select_columns(row: Record, *, columns: list[str] | str) -> Record:
    return {name: row[require_column(row, name)] for name in ([columns] if isinstance(columns, str) else columns)}


@register_handler
def remove_columns(row: Record, *, columns: list[str] | str) -> Record:
    removed = {find_column(row, name) for name in ([columns] if isinstance(columns, str) else columns)}
    return {name: value for name, value in row.items() if name not in removed}


@register_handler
def duplicate_column(row: Record, *, column: str, to: str) -> Record:
    if to in row:
        raise BadRow(f"the column {show(to)} exists already; remove it first")
    return row | {to: row[require_column(row, column)]}


@register_handler
def explode_column(row: Record, *, column: str) -> list[Record]:
    """A row for each item of a list, with the item in its place."""
    name = require_column(row, column)
    return [row | {name: item} for item in as_structure(row[name], list, f"`{name}`")]


@register_handler
def template(row: Record, *, template: str, to: str = "text", tokenizer: Any) -> Record:
    """Render Jinja in a sandbox. It sees each column, the whole `row`, and special tokens such as `eos_token`."""
    names = {plain_name(name): value for name, value in row.items()}
    return row | {to: _compile(template).render({**tokenizer.special_tokens_map, "row": row, **names, **row})}


@register_handler
def append_eos(row: Record, *, column: str = "text", tokenizer: Any) -> Record:
    name = require_column(row, column)
    return row | {name: as_text(row[name], f"`{column}`").removesuffix(tokenizer.eos_token) + tokenizer.eos_token}


@register_handler
def filter_length(row: Record, *, column: str = "text", min: int = 0, max: int | None = None) -> Record | None:
    """Keep rows whose column has `min` to `max` characters, or items if it is a list."""
    length = len(row[require_column(row, column)])
    return row if min <= length and (max is None or length <= max) else None


@register_handler
def drop_system_message(
    row: Record, *, column: str | None = None, role_key: str | None = None, roles: list[str] | str = "system"
) -> Record:
    """Remove a conversation's first message if it has one of these roles."""
    name = require_column(row, column) if column else find_column(row, "messages") or find_column(row, "conversations")
    if name is None or not (isinstance(row[name], list) or is_list_of_messages(row[name])):
        return row
    messages = as_structure(row[name], list, f"`{name}`")
    first = {plain_name(key): value for key, value in messages[0].items()} if is_list_of_messages(messages) else {}
    role = first.get(plain_name(role_key)) if role_key else first.get("role") or first.get("from")
    return row | {name: messages[1:]} if plain_name(role) in map(plain_name, listed(roles)) else row


@lru_cache
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_not_null
    )
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"Handler 'template': line {error.lineno} of the template: {error.message}.") from None


def _not_null(value: Any) -> Any:
    if value is None:
        raise BadRow("the template prints a null value; give it a default, as in `{{ column or '' }}`")
    return value
