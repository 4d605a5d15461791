"""A digest of what a function does: its code, and the user's code and values that it reaches.

Neither its source text nor its pickle would do: the first misses helpers and constants, and the second names a
function by its import path.
"""

import dis
import functools
import random
import sys
import sysconfig
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tuning_data.hashing import digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def code_digest(*values: Any, as_first_released: bool = False) -> str:
    """The first release stored digests that look less far: not into what libraries have bound, nor into packages."""
    return digest(*_Walk(looks_far=not as_first_released).facts(values))


@dataclass
class _Walk:
    looks_far: bool
    _seen: set[int] = field(default_factory=set)

    def facts(self, value: Any) -> Iterator[object]:
        if isinstance(value, str | bytes | int | float | None):
            yield repr(value)
        elif isinstance(value, list | tuple | set | frozenset | dict):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            yield type(value).__name__, len(value)
            for item in items:
                yield from self.facts(item)
                if isinstance(value, dict):
                    yield from self.facts(value[item])
        elif isinstance(value, types.MethodType):
            yield from self.facts((value.__func__, _owner(value) if self.looks_far else value.__self__))
        elif isinstance(value, functools.partial):
            yield from self.facts((value.func, value.args, value.keywords))
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            yield from self._of_object(value)

    def _of_object(self, value: Any) -> Iterator[object]:
        if wrapped := getattr(value, "__wrapped__", None):
            yield from self.facts(wrapped)
        if isinstance(value, types.CodeType):
            yield value.co_code
            yield from self.facts((value.co_names, value.co_varnames, value.co_consts))
        elif isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_INSTALLED):
            reached = [value.__globals__.get(name) for name in _names(value.__code__, "LOAD_GLOBAL")]
            imported = [self._imported(name) for name in _names(value.__code__, "IMPORT_NAME")]
            own = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            yield from self.facts((*own, _enclosed(value), reached, imported))
        elif isinstance(value, types.ModuleType):
            yield value.__name__, str(getattr(value, "__version__", ""))
            if _is_users(value):
                yield from self.facts({name: member for name, member in vars(value).items() if name[:2] != "__"})
        elif isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
            members = {name: member for name, member in vars(value).items() if callable(member) or name[:2] != "__"}
            yield from self.facts((value.__bases__, members))
        elif isinstance(value, property):
            yield from self.facts(value.fget)
        elif hasattr(value, "__qualname__"):
            library = sys.modules.get(str(getattr(value, "__module__", "")).split(".")[0])
            yield value.__qualname__, getattr(library, "__name__", ""), str(getattr(library, "__version__", ""))
            if self.looks_far and (bound := _bound_to(value)):
                yield from self.facts(bound)
        elif _is_users(sys.modules.get(type(value).__module__)) and hasattr(value, "__dict__"):
            yield from self.facts((type(value), vars(value)))
        else:
            yield _pickle_digest(value)

    def _imported(self, name: str) -> object:
        """A module that a function imports as it runs: the user's own by its text, whether or not it is loaded yet."""
        try:
            origin = getattr(find_spec(name), "origin", None) or ""
        except (ImportError, ValueError):
            return name
        if not origin.endswith(".py") or origin.startswith(_INSTALLED):
            return name
        if self.looks_far and Path(origin).name == "__init__.py":
            return [file.read_bytes() for file in sorted(Path(origin).parent.rglob("*.py"))]
        return Path(origin).read_bytes()


def _bound_to(function: Any) -> list[Any]:
    """The values that a library's callable was made with, such as the pattern of `re.compile(...).sub`."""
    if isinstance(function, types.FunctionType):
        # A decorator's closure holds state, such as a cache, and its `__wrapped__` is looked at already.
        return [] if hasattr(function, "__wrapped__") else _enclosed(function)
    return [] if (owner := _owner(function)) is None else [owner]


def _owner(method: Any) -> Any:
    """None where it is state rather than content: a random generator, or what the method only adds to."""
    owner = getattr(method, "__self__", None)
    is_random = isinstance(owner, random.Random | np.random.RandomState | np.random.Generator)
    is_sink = isinstance(method, types.BuiltinMethodType) and method.__name__ in ("append", "add", "extend", "write")
    return None if is_random or is_sink or isinstance(owner, types.ModuleType) else owner


def _enclosed(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or ()]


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
