"""The groups that `split_by` keeps on one side: the rows that have the same prompt, or the same value in a column.

A group is a hash of that text alone, so it is the same in every stage, format and dataset.
"""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from tuning_data.config.dataset import BY_PROMPT
from tuning_data.errors import BadRow, show
from tuning_data.read.columns import to_json
from tuning_data.read.nested_columns import reach
from tuning_data.read.notes import Note
from tuning_data.read.shards import Record

Groups = dict[str, int]  # by the value of `split_by`

_WHOLE_NUMBER = re.compile(r"-?\d+(?=\.0+$)")  # pandas writes 7 as 7.0 in a column that has blanks
# A conversation as one text, as in Anthropic's HH-RLHF.
_FIRST_TURN = re.compile(r"^(?:### )?(?:Human|User):(.*?)^(?:### )?Assistant:", re.MULTILINE | re.DOTALL)
_DEPENDS_ON_REPLIES = (
    "with no `prompt` but what their two sides begin with, so `split_by: prompt` may part rows of one question; "
    "give the prompt a column"
)


@dataclass(frozen=True)
class Grouping:
    """Finds a dataset's groups for each `split_by` of the recipe, since what one dataset holds out binds them all."""

    kinds: tuple[str, ...]
    own: str  # this dataset's `split_by`
    is_split: bool  # whether rows are held out of this dataset

    @property
    def columns(self) -> list[str]:
        return [kind for kind in self.kinds if kind != BY_PROMPT]

    def in_columns(self, row: Record) -> Groups:
        """Those that the row has at this point of its way through the handlers."""
        groups = {}
        for column in self.columns:
            with suppress(BadRow):
                if text := _cell_text(reach(row, column)):
                    groups[column] = _hash(text)
        return groups

    def completed(self, groups: Groups, row: Record, record: Record, notes: list[Note]) -> Groups:
        """With the record's prompt. A row that lacks its own dataset's group is refused, or noted."""
        if BY_PROMPT in self.kinds and (prompt := _first_user_text(record)):
            turn = _FIRST_TURN.search(prompt)
            # Formats differ in white space: each joins parts, or an instruction and its input, in its own way.
            groups = groups | {BY_PROMPT: _hash("".join((turn[1] if turn else prompt).split()))}
            if not turn and _is_shared_start(row, record):
                notes.append(_DEPENDS_ON_REPLIES)
        if self.own in groups or self.own not in self.kinds:
            return groups
        if self.own == BY_PROMPT:
            notes.append("with no text in a first user turn, so `split_by: prompt` goes by the whole row")
        elif not self.is_split:
            notes.append(f"with no {show(self.own)} for `split_by`, and so trained whichever groups are held out")
        else:
            try:
                reach(row, self.own)
                cause = "it is blank."
            except BadRow as error:
                cause = str(error)
            raise BadRow(f"`split_by` names {show(self.own)}, but {cause} Fill it in, or change `split_by`.")
        return groups


def _first_user_text(record: Record) -> str:
    prompt: Any = record.get("prompt", record.get("messages", ""))
    if not isinstance(prompt, str):
        prompt = next((message.get("content", "") for message in prompt if message["role"] == "user"), "")
    if not isinstance(prompt, str):
        prompt = "".join(part.get("text", "") for part in prompt)
    return prompt.strip()


def _is_shared_start(row: Record, record: Record) -> bool:
    prompt, chosen = record.get("prompt"), record.get("chosen")
    if not (isinstance(prompt, str) and isinstance(chosen, str)):
        return False
    texts = [value for value in row.values() if isinstance(value, str)]
    return prompt + chosen in texts and prompt.strip() not in map(str.strip, texts)


def _cell_text(value: Any) -> str:
    """The same for a value however a file type spells it: 7, 7.0 and "7" are one customer."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = to_json(value) if isinstance(value, bool | list | dict) else str(value).strip()
    return whole[0] if (whole := _WHOLE_NUMBER.match(text)) else text


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", text).encode(errors="surrogatepass"))
