"""Conversations with images: the processor says what text stands for each image, and the spans move with it."""

from collections.abc import Callable
from typing import Any

import msgspec

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.errors import BadRow, ConfigError
from tuning_data.hashing import digest
from tuning_data.read.images import open_image
from tuning_data.read.shards import Record


def processor_digest(processor: Any) -> str:
    """Of the settings that decide how many tokens an image takes."""
    if processor is None:
        return ""
    settings = {key: value for key, value in processor.to_dict().items() if key not in ("chat_template", "tokenizer")}
    return digest(type(processor).__name__, msgspec.json.encode(settings, enc_hook=repr, order="sorted"))


def expand_images(processor: Any, row: Rendered, references: list[str], count_tokens: Callable[[str], int]) -> Record:
    """Change the row to the processor's own text, and return what its example serves besides tokens."""
    references = references[: row.text.count(processor.image_token)] if row.is_prefix else references
    if (shown := row.text.count(processor.image_token)) != len(references):
        raise BadRow(
            f"the chat template shows {shown} images, and the row has {len(references)}. Check `chat_template`."
        )
    if not references:
        return {}
    images = [open_image(reference) for reference in references]
    try:
        output = processor(
            text=[row.text], images=[images], add_special_tokens=False, return_text_replacement_offsets=True
        )
    except ValueError as error:
        raise BadRow(f"the processor refuses the row's images: {str(error).rstrip('.')}.") from None
    if "text_replacement_offsets" not in output:
        raise ConfigError(
            f"{type(processor).__name__} does not tell where it puts image tokens, so replies cannot be located."
        )
    replacements = output["text_replacement_offsets"][0]

    def moved(position: int) -> int:
        return position + sum(
            len(each["replacement"]) - len(each["text"]) for each in replacements if each["span"][1] <= position
        )

    row.spans, row.typed = list(map(moved, row.spans)), list(map(moved, row.typed))
    for each in reversed(replacements):
        row.text = row.text[: each["span"][0]] + each["replacement"] + row.text[each["span"][1] :]
    if count_tokens(row.text) != len(output["input_ids"][0]):
        raise ConfigError(
            f"{type(processor).__name__} changes more than the image marks, so replies cannot be located."
        )
    starts = [each["new_span"][0] for each in replacements]
    if any(start <= at < stop for at in starts for start, stop in zip(row.spans[::2], row.spans[1::2])):
        raise BadRow("an image lies in text that would be trained. Train the assistant's replies only.")
    # A row is cut only after a reply or within the first, so counting the replies before an image tells if it stays.
    replies_before = [sum(stop <= at for stop in row.spans[1::2]) for at in starts]
    return {"images": references, "replies_before": replies_before}
