"""Collators for rows with images, audio or video. The files are decoded here, in the DataLoader's workers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from tuning_data.collators._rows import Row, document_lengths, labels_of
from tuning_data.collators.packed import PackedCollator
from tuning_data.collators.padded import PaddedCollator
from tuning_data.errors import BadRow, DataError
from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.media import IMAGES, MEDIA_COLUMNS, Medium
from tuning_data.media.processor import OF_TEXT, TOKEN_TYPES, Loaded, MediaProcessor
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of

logger = logging.getLogger(__name__)

Batch = dict[str, Any]


@dataclass
class MediaCollator:
    """Pads the text, and adds what the processor makes of the rows' `images`, `audios` and `videos`.

    >>> tokenizer, folder = processor.tokenizer, "recipes/data/media"
    >>> data = DataModule({"datasets": [f"{folder}/shapes.jsonl"], "media_dir": folder}, tokenizer, processor)
    >>> batch = MediaCollator(processor, tokenizer.pad_token_id, folder)([data.train_dataset[0]])
    >>> "pixel_values" in batch
    True

    Each document of a packed row gets a line of its own. `VisionCollator` is another name for this class.
    """

    processor: Any
    pad_token_id: int
    media_dir: str | None = None
    pad_to_multiple_of: int | None = None
    # A batch that lacks one of these gets a small one after its last trained token, so that every rank runs its tower.
    stand_ins: Sequence[Medium] = field(default=(), kw_only=True)

    def __call__(self, rows: Sequence[Row]) -> Batch:
        use_one_thread_in_dataloader_worker()
        try:
            loaded = [[self.media.load(own, self.media_dir) for own in _references(row)] for row in rows]
        except BadRow as error:
            raise DataError(f"Since the data was prepared, {error}") from None
        rows, present = list(rows), [medium for own in loaded for document in own for medium in document]
        self.media.refuse_clashing(present)
        for medium in self.stand_ins:
            if not any(self.media.have_one_tower(medium, each) for each in present):
                shortest = min(range(len(rows)), key=lambda at: len(rows[at]["input_ids"]))
                noise, ids = self._noises[medium]
                rows[shortest] = _with_tail(rows[shortest], ids)
                loaded[shortest][-1] = {**loaded[shortest][-1], **noise}
                present.append(medium)
        return self.batch_of(rows, [document for own in loaded for document in own])

    def batch_of(self, rows: Sequence[Row], loaded: list[Loaded]) -> Batch:
        """`loaded` has the media of each document."""
        batch = PaddedCollator(self.pad_token_id, self.pad_to_multiple_of)(rows)
        if not any(loaded):
            return batch
        # Some processors give images a place for each line. Some for audio refuse a text without any.
        has_only_images = all(medium == IMAGES for own in loaded for medium in own)
        return self._with_features(batch, self._features(rows, loaded, with_text=has_only_images))

    @cached_property
    def media(self) -> MediaProcessor:
        return MediaProcessor(self.processor)

    @cached_property
    def _noises(self) -> dict[Medium, tuple[Loaded, np.ndarray]]:
        return {medium: self.media.noise(medium) for medium in self.stand_ins}

    def _features(self, rows: Sequence[Row], loaded: list[Loaded], *, with_text: bool = False) -> Any:
        """The processor's output for the documents that have media, or `with_text` for all."""
        given, token_ids = loaded if with_text else list(filter(None, loaded)), self.media.token_ids
        try:
            output = self.media.tensors(given)
        except (ValueError, RuntimeError) as error:
            raise DataError(
                f"{self.media.name} cannot put these rows' media in one batch ({str(error)[:200]}). If they are videos "
                "of different lengths, give its `video_processor` a fixed `num_frames`."
            ) from error
        made = np.isin(output["input_ids"], token_ids).sum(axis=1)[list(map(bool, given))]
        held = [np.isin(ids, token_ids).sum() for row in rows for ids in _documents(row)]
        for count, needed in zip((count for count, own in zip(held, loaded) if own), made):
            if count != needed:
                raise DataError(
                    f"A row has {count} tokens for its media, which now need {needed}: a file, the processor or the "
                    "row has changed since the data was prepared. Prepare it again."
                )
        return output

    def _with_features(self, batch: Batch, output: Any) -> Batch:
        """The ids come first, since trainers take a batch's size from its first tensor."""
        ids = batch["input_ids"]
        for name in output.keys() & TOKEN_TYPES:  # these follow the text, so they are ours to make
            is_of_media = output[name].any()
            batch[name] = torch.tensor(self.processor.create_mm_token_type_ids(ids)) if is_of_media else 0 * ids
        return batch | {name: own for name, own in output.items() if name not in OF_TEXT}


VisionCollator = MediaCollator


@dataclass
class PackedMediaCollator(MediaCollator):
    """As `PackedCollator`, with the features of the documents' media. `adapters/media_check.py` suits it to a model."""

    flatten: bool = False
    # From a batch with a line for each document, their positions on each axis. None for a model that has one axis.
    position_axes: Callable[[Batch], torch.Tensor] | None = None
    # Some such models find the documents of a pack only among all axes, so their batches of text need them too.
    has_axes_for_text: bool = False
    # Flash attention in a tower would take the text's boundaries for its own. It finds those of one line by itself.
    hides_boundaries: bool = False
    # Transformers looks up some masks by position, and so gives each document the first one's. With this, a position
    # is a place in the line. Only a document's last token, from which nothing is predicted, has 0 to mark its end.
    runs_positions_on: bool = False
    # For each medium that cannot be packed, why not. A batch that has it is padded.
    unpacked: dict[Medium, str] = field(default_factory=dict)
    _has_warned: bool = field(default=False, init=False, repr=False)

    def batch_of(self, rows: Sequence[Row], loaded: list[Loaded]) -> Batch:
        if reason := next((self.unpacked[each] for own in loaded for each in own if each in self.unpacked), None):
            if not self._has_warned:
                logger.warning("The documents of a pack with media each get a line of their own, as %s.", reason)
            self._has_warned = True
            return super().batch_of(rows, loaded)
        hides_boundaries = self.hides_boundaries and any(loaded)
        batch = PackedCollator(self.pad_token_id, self.pad_to_multiple_of, self.flatten or hides_boundaries)(rows)
        if not (any(loaded) or (self.position_axes and self.has_axes_for_text)):
            return batch
        output = self._features(rows, loaded) if any(loaded) else {}
        if self.position_axes:
            batch["position_ids"] = self._positions(rows, batch["position_ids"], output)
        elif self.runs_positions_on:
            is_last = batch["position_ids"].roll(-1, dims=1) == 0
            batch["position_ids"] = torch.arange(is_last.shape[1]) * ~is_last
        left_out = ("cu_seq_lens_", "max_length_") if hides_boundaries else ()
        return self._with_features({name: own for name, own in batch.items() if not name.startswith(left_out)}, output)

    def _positions(self, rows: Sequence[Row], of_text: torch.Tensor, output: Any) -> torch.Tensor:
        """First the text's, from which the model reads the documents; then its own axes, anew for each document."""
        assert self.position_axes
        apart = self._with_features(PaddedCollator(self.pad_token_id)(rows), output)
        axes = self.position_axes(apart)[:, apart["attention_mask"].bool()]
        lengths = torch.tensor([len(row["input_ids"]) for row in rows])
        is_real = torch.arange(of_text.shape[1]) < lengths.reshape(len(of_text), -1).sum(dim=1, keepdim=True)
        positions = of_text.repeat(1 + len(axes), 1, 1).to(axes.dtype)
        positions[1:, is_real] = axes
        return positions


def _references(row: Row) -> list[dict[str, list[str]]]:
    """Of each document."""
    columns = {name: [] if row.get(name) is None else list(row[name]) for name in MEDIA_COLUMNS}
    documents = len(document_lengths(row))
    if not any(columns.values()):
        return [{}] * documents
    if documents == 1:
        return [columns]
    if row.get("media_counts") is None:
        raise DataError("A pack has media, and no `media_counts` to say whose they are. Keep that column.")
    remaining = {name: iter(own) for name, own in columns.items()}
    counts = np.reshape(row["media_counts"], (documents, len(MEDIA_COLUMNS))).tolist()
    return [{name: list(islice(remaining[name], count)) for name, count in zip(MEDIA_COLUMNS, own)} for own in counts]


def _documents(row: Row) -> list[np.ndarray]:
    return np.split(np.asarray(row["input_ids"]), offsets_of(document_lengths(row))[1:-1])


def _with_tail(row: Row, ids: np.ndarray) -> Row:
    """Untrained tokens at the end of its last document, where no other token sees them."""
    lengths = document_lengths(row).copy()
    lengths[-1] += len(ids)
    labels = np.concatenate([labels_of(row), np.full(len(ids), IGNORE)])
    return {"input_ids": np.concatenate([row["input_ids"], ids]), "labels": labels, "seq_lengths": lengths}
