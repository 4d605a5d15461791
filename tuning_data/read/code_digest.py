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
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tuning_data.hashing import digest

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Saved folders hold digests, so each earlier version can still be computed. Version 2 added what libraries have bound,
# and packages; version 3, relative imports, and the classes of tuples and of objects with slots; version 4, the
# installed version of a library that has no `__version__`.
VERSIONS = 1, 2, 3, 4


def code_digest(*values: Any, version: int = VERSIONS[-1]) -> str:
    return digest(*_Walk(version).facts(values))


@dataclass
class _Walk:
    """Lists the facts that decide what a value does, following the user's own code and stopping at libraries."""

    version: int
    _seen: set[int] = field(default_factory=set)

    def facts(self, value: Any) -> Iterator[object]:
        if isinstance(value, str | bytes | int | float | None):
            yield repr(value)
        elif isinstance(value, list | tuple | set | frozenset | dict):
            items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            yield type(value).__name__, len(value)
            yield from self._of_users_class(value)
            for item in items:
                yield from self.facts(item)
                if isinstance(value, dict):
                    yield from self.facts(value[item])
        elif isinstance(value, types.MethodType):
            yield from self.facts((value.__func__, _owner(value) if self.version > 1 else value.__self__))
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
            reached = [value.__globals__.get(name) for name in _globals(value.__code__)]
            package = value.__globals__.get("__package__")
            imported = [self._imported(name, package) for name in _imports(value.__code__)]
            own = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            yield from self.facts((*own, _enclosed(value), reached, imported))
        elif isinstance(value, types.ModuleType):
            yield value.__name__, self._version_of(value)
            if _is_users(value):
                yield from self.facts({name: member for name, member in vars(value).items() if name[:2] != "__"})
        elif isinstance(value, type) and _is_users(sys.modules.get(value.__module__)):
            members = {name: member for name, member in vars(value).items() if callable(member) or name[:2] != "__"}
            yield from self.facts((value.__bases__, members))
        elif isinstance(value, property):
            yield from self.facts(value.fget)
        elif hasattr(value, "__qualname__"):
            library = sys.modules.get(str(getattr(value, "__module__", "")).split(".")[0])
            yield value.__qualname__, getattr(library, "__name__", ""), self._version_of(library)
            if self.version > 1 and (bound := _bound_to(value)):
                yield from self.facts(bound)
        elif _is_users(sys.modules.get(type(value).__module__)) and hasattr(value, "__dict__"):
            yield from self.facts((type(value), vars(value)))
        else:
            yield _pickle_digest(value)
            yield from self._of_users_class(value)

    def _version_of(self, module: types.ModuleType | None) -> str:
        if module is None or hasattr(module, "__version__") or self.version < 4 or _is_users(module):
            return str(getattr(module, "__version__", ""))
        return _installed_version(module.__name__.split(".")[0])

    def _of_users_class(self, value: Any) -> Iterator[object]:
        if self.version > 2 and _is_users(sys.modules.get(type(value).__module__)):
            yield from self.facts(type(value))

    def _imported(self, name: str, package: str | None) -> object:
        """A module that a function imports as it runs: the user's own by its text, whether or not it is loaded yet."""
        name = name if self.version > 2 else name.lstrip(".")
        try:
            origin = getattr(find_spec(name, package), "origin", None) or ""
        except (ImportError, ValueError):
            return name
        if not origin.endswith(".py") or origin.startswith(_INSTALLED):
            return name
        if self.version > 1 and Path(origin).name == "__init__.py":
            return [file.read_bytes() for file in sorted(Path(origin).parent.rglob("*.py"))]
        return Path(origin).read_bytes()


@functools.cache
def _installed_version(package: str) -> str:
    if package in sys.stdlib_module_names:  # spares the search through all that is installed
        return ""
    return " ".join(map(metadata.version, sorted(metadata.packages_distributions().get(package, ()))))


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


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return own + [step for constant in inner for step in _instructions(constant)]


def _globals(code: types.CodeType) -> list[str]:
    return [step.argval for step in _instructions(code) if step.opname == "LOAD_GLOBAL"]


def _imports(code: types.CodeType) -> list[str]:
    """With the leading dots of a relative import, whose number is loaded two instructions before it."""
    steps = _instructions(code)
    return ["." * dots.argval + step.argval for dots, step in zip(steps, steps[2:]) if step.opname == "IMPORT_NAME"]


def _pickle_digest(value: Any) -> str:
    from datasets.fingerprint import Hasher

    try:
        return Hasher.hash(value)
    except Exception:  # a lock, a socket or the like, which has no content
        return type(value).__qualname__
