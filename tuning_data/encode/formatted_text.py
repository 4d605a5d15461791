"""Trained spans of text that is formatted already, found by position in the text."""

from collections.abc import Sequence
from itertools import accumulate

from tuning_data.encode.tokenizer.texts import Text
from tuning_data.errors import BadRow, show
from tuning_data.read.shards import Record


def from_segments(segments: list[Record]) -> Text:
    """Segments are taken as written, with no BOS or EOS added."""
    spans: list[int] = []
    edges = accumulate((len(segment["text"]) for segment in segments), initial=0)
    for segment, start in zip(segments, edges):
        if segment["label"] and segment["text"]:
            stop = start + len(segment["text"])
            if spans and spans[-1] == start:
                spans[-1] = stop
            else:
                spans += start, stop
    return Text("".join(segment["text"] for segment in segments), spans)


def from_markers(text: str, response: str, instruction: str | None, end_tokens: Sequence[str], eos: str) -> Text:
    """Train after the last response marker; or, given both, from each one to the next instruction marker."""
    if response not in text:
        raise BadRow(
            f"the text does not contain the `response_template` {show(response)}. Check its spaces and line breaks."
        )
    spans: list[int] = []
    at = text.find(response) if instruction else text.rfind(response)
    while at >= 0:
        start = at + len(response)
        stop = text.find(instruction, start) if instruction else -1
        stop = len(text) if stop < 0 else stop
        trimmed = text[start:stop].rstrip()
        spans += start, start + len(trimmed) if trimmed.endswith(tuple(end_tokens)) else stop
        at = text.find(response, stop)
    return Text(text, spans, opened=True, closed=spans[-1] == len(text) and not text.endswith(eos))
