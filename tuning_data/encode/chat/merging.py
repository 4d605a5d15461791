"""Merging the rows of one conversation, where each reply has its own and one row is the start of the next.

A template that drops the reasoning of earlier questions still shows it through a run of tool calls. So the row of a
call's successor begins with the call's whole row, and can train both.
"""

import msgspec
import numpy as np

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer


def merged(rows: list[Rendered], reference: ReferenceTokenizer) -> list[Rendered]:
    """Each reply is still trained once, after the same tokens."""
    kept = rows[:1]
    for row in rows[1:]:
        if kept[-1].spans and _goes_on_from(row.text, kept[-1].text[: kept[-1].spans[-1]], reference):
            row = _with_spans_of(kept.pop(), row)
        kept.append(row)
    return kept


def _goes_on_from(text: str, start: str, reference: ReferenceTokenizer) -> bool:
    """No token reaches across the end of an added token. Elsewhere, only the tokenizer can tell."""
    if not text.startswith(start):
        return False
    if any(start.endswith(token) for token in reference.added_tokens if token.strip()):
        return True
    ids = reference.ids([start, text])
    return np.array_equal(ids[0], ids[1][: len(ids[0])])


def _with_spans_of(earlier: Rendered, row: Rendered) -> Rendered:
    end, spans = earlier.spans[-1], list(earlier.spans)
    for start, stop in zip(row.spans[::2], row.spans[1::2]):
        if stop > end:  # with `train_on: all`, the later row's spans cover its history too
            spans += max(start, end), stop
    return msgspec.structs.replace(
        row, spans=spans, flags=row.flags | earlier.flags, trained=[*earlier.trained, *row.trained]
    )
