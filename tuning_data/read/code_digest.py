"""A digest of what a function does: its code, and the user's code and values that it reaches.

Neither its source text nor its pickle would do: the first misses helpers and constants, and the second names a
function by its import path.
"""

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuning_data.hashing import digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def code_digest(*values: Any) -> str:
    return digest(*_facts(values, set()))


def _facts(value: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, list | tuple | set | frozenset | dict):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        yield type(value).__name__, len(value)
        for item in items:
            yield from _facts(item, seen)
            if isinstance(value, dict):
                yield from _facts(value[item], seen)
    elif isinstance(value, types.MethodType):
        yield from _facts((value.__func__, value.__self__), seen)
    elif isinstance(value, functools.partial):
        yield from _facts((value.func, value.args, value.keywords), seen)
    elif id(value) not in seen:
        seen.add(id(value))
        yield from _object_facts(value, seen)


def _object_facts(value: Any, seen: set[int]) -> Iterator[object]:
    if wrapped := getattr(value, "__wrapped__", None):
        yield from _facts(wrapped, seen)
    if isinstance(value, types.CodeType):
        yield value.co_code
        yield from _facts((value.co_names, value.co_varnames, value.co_consts), seen)
    elif isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_INSTALLED):
        reached = [value.__globals__.get(name) for name in _names(value.__code__, "LOAD_GLOBAL")]
        imported = [_imported(name) for name in _names(value.__code__, "IMPORT_NAME")]
        enclosed = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from _facts(
            (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), enclosed, reached, imported), seen
        )
    elif isinstance(value, types.ModuleType):
        yield from _module_facts(value, seen)
    elif isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
        members = {name: member for name, member in vars(value).items() if callable(member) or name[:2] != "__"}
        yield from _facts((value.__bases__, members), seen)
    elif isinstance(value, property):
        yield from _facts(value.fget, seen)
    elif hasattr(value, "__qualname__"):
        library = sys.modules.get(str(getattr(value, "__module__", "")).split(".")[0])
        yield value.__qualname__, getattr(library, "__name__", ""), str(getattr(library, "__version__", ""))
    elif _is_users(sys.modules.get(type(value).__module__)) and hasattr(value, "__dict__"):
        yield from _facts((type(value), vars(value)), seen)
    else:
        yield _pickle_digest(value)


def _module_facts(module: types.ModuleType, seen: set[int]) -> Iterator[object]:
    yield module.__name__, str(getattr(module, "__version__", ""))
    if _is_users(module):
        yield from _facts({name: member for name, member in vars(module).items() if name[:2] != "__"}, seen)


def _imported(name: str) -> object:
    """A module that a function imports as it runs: the user's own by its text, whether or not it is loaded yet."""
    try:
        origin = getattr(find_spec(name), "origin", None) or ""
    except (ImportError, ValueError):
        return name
    return Path(origin).read_bytes() if origin.endswith(".py") and not origin.startswith(_INSTALLED) else name


def _is_users(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    return not (getattr(module, "__file__", None) or _INSTALLED[0]).startswith(_INSTALLED)


def _names(code: types.CodeType, operation: str) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == operation]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return own + [name for constant in inner for name in _names(constant, operation)]


def _pickle_digest(value: Any) -> str:
    from datasets.fingerprint import Hasher

    try:
        return Hasher.hash(value)
    except Exception:  # a lock, a socket or the like, which has no content
        return type(value).__qualname__
