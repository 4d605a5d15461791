"""What a template asks of the text in messages, found by watching each operation on a skeleton's placeholders.

A template that only copies that text, trims it and searches it for fixed words takes the same course through any text
that has nothing to trim and none of those words. Every other use, such as measuring or slicing it, rules that out.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import CodeType
from typing import Any

from jinja2 import Environment, Template, nodes
from jinja2.visitor import NodeTransformer

from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.encode.chat.skeleton import PLACEHOLDER

logger = logging.getLogger(__name__)

_WHITE_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))

_BLIND = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "number", "default"}
_TRIMS = {"trim", "strip", "lstrip", "rstrip"}
_SEARCHES = {"contains", "==", "startswith", "endswith", "split", "rsplit", "partition", "replace", "find"}
_WALKS = {"for", "[]", ".", "get", "items", "keys", "length", "count", "first", "last", "list", "reverse", "join"}

# An operation's name, and its other operands if they are all constants.
_Use = tuple[str, tuple[Any, ...] | None]


@dataclass
class Conditions:
    """Text meets them if it holds none of `words`, and neither starts nor ends with one of `trimmed`."""

    words: set[str] = field(default_factory=set)
    trimmed: set[str] = field(default_factory=set)


class _ReadsText(Exception):
    pass


class TemplateWatcher:
    """Runs a template on a skeleton, and notes every operation that touches a placeholder."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._conditions = Conditions()
        self._compiled: Template | None = None

    def conditions(self, skeleton: Chat, prompt: bool, text: str) -> Conditions | None:
        """What a message must avoid for the template to copy it unchanged; None if the template inspects messages."""
        if not (sandbox := _sandbox()):
            return None
        self._conditions = Conditions()
        try:
            watched = self._template(sandbox).render(
                messages=skeleton.messages, tools=None, add_generation_prompt=prompt, **skeleton.kwargs
            )
        except Exception:  # a template can raise anything
            return None
        return self._conditions if watched == text else None

    def _template(self, sandbox: Environment) -> Template:
        if self._compiled is None:
            environment, code = _watching(sandbox, self._watch), _instrumented(sandbox, self._renderer.sources["plain"])
            self._compiled = Template.from_code(environment, code, environment.make_globals(self._renderer.constants))
        return self._compiled

    def _watch(self, value: Any, operation: str, constants: tuple[Any, ...] | None) -> Any:
        if operation not in _BLIND and (isinstance(value, Iterator) or PLACEHOLDER.search(repr(value))):
            if isinstance(value, str):
                self._note_use_of_text(value, operation, constants)
            elif not _passes_over_text(value, operation, constants):
                raise _ReadsText
        return value

    def _note_use_of_text(self, text: str, operation: str, constants: tuple[Any, ...] | None) -> None:
        match constants:
            case () | (str(),) if operation in _TRIMS:
                self._conditions.trimmed.update(constants[0] if constants else _WHITE_SPACE)
            case ("" | None,) if operation == "==":  # the text is never empty
                pass
            # Where the text is joined to more, a word could lie across the seam.
            case (str(word), *_) if operation in _SEARCHES and PLACEHOLDER.fullmatch(text):
                self._conditions.words.add(word)
            case _:
                raise _ReadsText


@cache
def _sandbox() -> Environment | None:
    """Templates are untrusted, so they run in the sandbox that `apply_chat_template` has hardened. It is private."""
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        return _compile_jinja_template("").environment
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning("Conversations take about twice as long to encode with this Transformers (%s).", error)
        return None


def _watching(sandbox: Environment, watch: Callable[..., Any]) -> Environment:
    environment = sandbox.overlay()
    environment.filters = environment.filters | {"watch": watch}
    return environment


@lru_cache(maxsize=32)
def _instrumented(sandbox: Environment, source: str) -> CodeType:
    """Compiling takes a tenth of a second, and each dataset has a watcher. The code looks its filters up as it runs."""
    environment = _watching(sandbox, lambda value, *_: value)
    return environment.compile(_Instrumenter().visit(environment.parse(source)).set_environment(environment))


def _passes_over_text(holder: Any, operation: str, constants: tuple[Any, ...] | None) -> bool:
    """Whether an operation on messages, or on whatever else holds text, leaves the text itself unread."""
    match operation, constants:
        case "selectattr" | "rejectattr", ("role" | "type", *_):
            return True
        case "contains", _:
            return isinstance(holder, dict)
    return operation in _WALKS


class _Instrumenter(NodeTransformer):
    """Passes every operand that an operation could read through the filter `watch`."""

    def __init__(self) -> None:
        self._uses: dict[int, _Use] = {}

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        for operand, use in _uses(node):
            self._uses.setdefault(id(operand), use)
        super().generic_visit(node)
        if id(node) not in self._uses:
            return node
        return nodes.Filter(node, "watch", list(map(nodes.Const, self._uses[id(node)])), [], None, None)


def _uses(node: nodes.Node) -> Iterator[tuple[nodes.Node, _Use]]:
    """The operands that a node reads. The nodes not named here carry text along, or test whether there is any."""
    subject: nodes.Node | None
    match node:
        case nodes.Filter(node=None):
            raise _ReadsText  # a filter on a whole block has no operand to watch
        case nodes.Filter() | nodes.Test():
            name, subject, others = node.name, node.node, _children(node, "node")
        case nodes.Call(node=nodes.Getattr() as method):
            name, subject, others = method.attr, method.node, _children(node, "node")
        case nodes.Compare(ops=[nodes.Operand(op="in" | "notin") as test]):
            name, subject, others = "contains", test.expr, [node.expr]
        case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne") as test]):
            name, subject, others = "==", node.expr, [test.expr]
        case nodes.Getitem() | nodes.Getattr():
            name, subject, others = "[]" if isinstance(node, nodes.Getitem) else ".", node.node, _children(node, "node")
        case nodes.For():
            name, subject, others = "for", node.iter, []
        case nodes.Pair():
            name, subject, others = "", None, [node.key]
        case nodes.Compare() | nodes.Mod():
            name, subject, others = "", None, _children(node)
        case _:
            return
    if subject is not None:
        constants = tuple(other.value for other in others if isinstance(other, nodes.Const))
        is_fixed = len(constants) == len(others) and not getattr(node, "kwargs", None)
        yield subject, (name, constants if is_fixed else None)
    yield from ((other, ("", None)) for other in others)


def _children(node: nodes.Node, *without: str) -> list[nodes.Node]:
    """The expressions that a node holds, in place of the keywords, operands and slices around them."""
    return [
        expression
        for child in node.iter_child_nodes(exclude=without)
        for expression in (_children(child) if isinstance(child, nodes.Helper | nodes.Slice) else [child])
    ]
