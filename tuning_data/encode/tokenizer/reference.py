"""The user's tokenizer: slow, and right by definition."""

import copy
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from tuning_data.errors import BadRow, show
from tuning_data.hashing import digest
from tuning_data.store.block import TokenBlock, spans_of
from tuning_data.store.ragged import Ragged

_STAND_IN = "\U000f7d31"  # from a private-use plane


class ReferenceTokenizer:
    """Calls the user's tokenizer without changing it. Every faster way of encoding is checked against this one."""

    def __init__(self, tokenizer: Any) -> None:
        backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        # A call resets these on the tokenizer, and the caller's must not change.
        split_special = getattr(tokenizer, "split_special_tokens", False)
        has_state = backend and (
            backend.truncation or backend.padding or backend.encode_special_tokens != split_special
        )
        self.tokenizer = copy.deepcopy(tokenizer) if has_state else tokenizer
        self.backend: Any = getattr(self.tokenizer, "backend_tokenizer", None)
        if has_state:
            self.tokenizer.backend_tokenizer.no_truncation()
            self.tokenizer.backend_tokenizer.no_padding()
        self.added_tokens = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        self._without: dict[frozenset[str], tuple[Any, dict[int, int]]] = {}

    @cached_property
    def json(self) -> str:
        return self.backend.to_str() if self.backend else ""

    @cached_property
    def sections(self) -> dict[str, msgspec.Raw]:
        """The top level of `json`. Each section is left unparsed, since the model's may have megabytes."""
        return msgspec.json.decode(self.json, type=dict[str, msgspec.Raw])

    def steps(self, section: str) -> list[dict[str, Any]]:
        """What the `normalizer`, the `pre_tokenizer` or the `decoder` does, in order."""
        return _flattened(msgspec.json.decode(self.sections[section]))

    @cached_property
    def digest(self) -> str:
        """Of the tokenizer's content. The pad token is left out, as trainers set it."""
        tokenizer = self.tokenizer
        pieces = getattr(tokenizer, "sp_model", None)
        content = self.json.encode() or [
            sorted(tokenizer.get_vocab().items()),
            pieces and pieces.serialized_model_proto(),
        ]
        behaviour = self.ids([" Hello, World! é 12\n", "".join(self.added_tokens)]).values.tolist()
        return digest(content, behaviour, self.frame, tokenizer.bos_token, tokenizer.eos_token)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text."""
        return frame_around(self.ids(["a"])[0].tolist(), self.tokenizer("a")["input_ids"])

    @property
    def unknown_id(self) -> int | None:
        """Byte-level tokenizers have no such token, and give their EOS as it."""
        return self.tokenizer.unk_token_id if "unk" in str(self.tokenizer.unk_token).lower() else None

    def ids(self, texts: list[str]) -> Ragged:
        return Ragged.of(self._call(texts)["input_ids"] if texts else [])

    def block(self, texts: list[str], char_spans: Ragged) -> TokenBlock:
        """Ids, and the tokens that overlap each span of characters."""
        if not texts:
            return TokenBlock(Ragged.of([]), spans_of([]))
        output = self._call(texts)
        positions = [char_spans[row].ravel().tolist() for row in range(len(texts))]
        if self.backend:
            spans = [_overlapping(encoding.offsets, at) for encoding, at in zip(output.encodings, positions)]
        else:
            spans = [self._by_prefixes(*row) for row in zip(texts, output["input_ids"], positions)]
        return TokenBlock(Ragged.of(output["input_ids"]), spans_of(spans))

    def keeping_text(
        self, text: str, positions: list[int], typed: Sequence[int], control: frozenset[str]
    ) -> tuple[list[int], list[int]]:
        """Ids and token spans where the control tokens at the `typed` positions stay text.

        A copy of the tokenizer knows each control token only under a stand-in of the same length, which replaces
        the template's own. The text around it is then encoded exactly as usual.
        """
        if not self.backend:
            raise BadRow("a message holds a control token, which this tokenizer cannot keep as text. " + _REMEDY)
        if _STAND_IN in text:
            raise BadRow(f"a message holds both a control token and the character {show(_STAND_IN)}. " + _REMEDY)
        if control not in self._without:
            self._without[control] = self._with_stand_ins(control)
        encoder, original_ids = self._without[control]
        chars = list(text)
        for token in control:
            at = -1
            while (at := text.find(token, at + 1)) >= 0:
                chars[at] = text[at] if at in typed else _STAND_IN
        encoding = encoder.encode("".join(chars), add_special_tokens=False)
        if forged := control.intersection(encoding.tokens):
            raise BadRow(f"the tokenizer turns a typed {show(min(forged))} into the control token itself. " + _REMEDY)
        return [original_ids.get(index, index) for index in encoding.ids], _overlapping(encoding.offsets, positions)

    def _with_stand_ins(self, control: frozenset[str]) -> tuple[Any, dict[int, int]]:
        added = msgspec.json.decode(self.sections["added_tokens"])
        for token in added:
            token["content"] = _STAND_IN + token["content"][1:] if token["content"] in control else token["content"]
        encoder = type(self.backend).from_buffer(msgspec.json.encode(self.sections | {"added_tokens": added}))
        return encoder, {encoder.token_to_id(token["content"]): token["id"] for token in added}

    def _call(self, texts: list[str]) -> Any:
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)

    def _by_prefixes(self, text: str, ids: list[int], positions: list[int]) -> list[int]:
        """For tokenizers without offsets: a position's token is where the ids of the text before it part ways."""
        edges = []
        for index, prefix in enumerate(self._call([text[:at] for at in positions])["input_ids"] if positions else []):
            shared = len(os.path.commonprefix([prefix, ids]))  # noqa: RUF071 - these are not paths
            edges.append(shared + (index % 2 == 1 and shared < len(prefix)))
        return edges


_REMEDY = "Remove it from the text, or set `control_tokens: keep`."


def frame_around(bare: list[int], framed: list[int]) -> tuple[list[int], list[int]]:
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def _flattened(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    (inner,) = (value for value in step.values() if isinstance(value, list))
    return [each for own in inner for each in _flattened(own)]


def _overlapping(offsets: list[tuple[int, int]], positions: list[int]) -> list[int]:
    edges = []
    for start, stop in zip(positions[::2], positions[1::2]):
        edges.append(bisect_right(offsets, start, key=lambda offset: offset[1]) if start else 0)
        edges.append(bisect_left(offsets, stop, key=lambda offset: offset[0]))
    return edges
