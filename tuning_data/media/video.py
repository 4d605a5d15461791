"""Video, as those of its frames that the processor asks for."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tuning_data.errors import BadRow
from tuning_data.media.images import Images
from tuning_data.media.medium import Medium
from tuning_data.media.references import PastLimit, Unreadable, frames_in, name_of
from tuning_data.media.tracks import opened_track, pyav
from tuning_data.store.block import RowFlag

MAX_PIXELS = 2_000_000_000  # of all the frames that are kept of one video

_SAMPLES_FOR_CHATS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_ASKING = Lock()  # files are measured in threads, and a tokenizer takes one call at a time


class VideoSize(NamedTuple):
    """Of the whole video, upright."""

    frames: int
    fps: float | None  # None for a list of images, of which all are kept
    width: int
    height: int

    def metadata(self, kept: list[int] | None = None) -> Any:
        from transformers.video_utils import VideoMetadata

        duration = self.fps and self.frames / self.fps
        return VideoMetadata(self.frames, self.fps, self.width, self.height, duration, frames_indices=kept)


class Clip(NamedTuple):
    """The frames that are kept, their numbers, and the size of the whole video."""

    pixels: np.ndarray
    kept: list[int]
    size: VideoSize


class Video(Medium):
    """A size is a `VideoSize`, and a loaded video is a `Clip`."""

    kind, column, flag = "video", "videos", RowFlag.HAS_VIDEO
    singular, plural = "a video", "videos"
    processor_parts = ("video_processor",)

    def measure(self, reference: str, processor: Any) -> VideoSize:
        if images := frames_in(reference):
            return _size_of_images(reference, [Images().measure(image, processor) for image in images])
        size = self._size(reference, processor, None)
        with opened_track(reference, self.kind, None) as track:
            for _ in track.frames():
                pass
        return size

    def load(self, reference: str, processor: Any, media_dir: str | None = None) -> Clip:
        if images := [Images().load(image, processor, media_dir) for image in frames_in(reference)]:
            size = _size_of_images(reference, [image.size for image in images])
            return Clip(np.stack(images), list(range(len(images))), size)
        clip = self.blank(self._size(reference, processor, media_dir), processor)
        kept = np.array(clip.kept)
        with opened_track(reference, self.kind, media_dir) as track:
            # PyAV's shared one has threads, for which a forked worker would wait for ever.
            to_rgb = partial(pyav().video.reformatter.VideoReformatter().reformat, format="rgb24", threads=1)
            for number, frame in zip(range(kept.max() + 1), track.frames()):
                if number in kept:
                    clip.pixels[kept == number] = _upright(frame, clip.size, to_rgb)
            clip.pixels[kept > number] = _upright(
                frame, clip.size, to_rgb
            )  # a decoder may give fewer frames than packets
        return clip

    def blank(self, size: VideoSize, processor: Any) -> Clip:
        kept = self._kept(size, processor)
        return Clip(np.zeros((len(kept), size.height, size.width, 3), np.uint8), kept, size)

    def noise(self, rng: np.random.Generator, scale: int, processor: Any) -> Clip:
        size = VideoSize(4, 2.0, 64 * scale, 64)
        return Clip(rng.integers(0, 256, (size.frames, size.height, size.width, 3), np.uint8), [0, 1, 2, 3], size)

    def arguments(self, loaded: list[list[Any]], processor: Any) -> dict[str, Any]:
        clips = [clip for own in loaded for clip in own]
        metadata = [clip.size.metadata(list(clip.kept)) for clip in clips]  # processors change these
        options = {"video_metadata": metadata, "do_sample_frames": False}
        return {"videos": [clip.pixels for clip in clips], "videos_kwargs": options}

    def _size(self, reference: str, processor: Any, media_dir: str | None) -> VideoSize:
        """It decodes one frame. Not every header states their number, so they are counted."""
        with opened_track(reference, self.kind, media_dir) as track:
            times, first = [], None
            for packet in track.packets():
                times += [packet.pts] if packet.size and not packet.is_discard else []
                first = first or next(iter(packet.decode()), None)
            if first is None or not times:
                raise Unreadable("it has no frames")
            sides = (first.height, first.width) if _quarter_turns(first) % 2 else (first.width, first.height)
            size = VideoSize(len(times), _frame_rate(track.stream, times), *sides)
            if (kept := len(self._kept(size, processor))) * size.width * size.height > MAX_PIXELS:
                raise PastLimit(
                    f"has over {MAX_PIXELS:,} pixels in the {kept:,} frames that the processor asks for. "
                    "Scale it down, or have the processor sample fewer"
                )
        return size

    def _kept(self, size: VideoSize, processor: Any) -> list[int]:
        """The numbers of the frames that the processor would sample, were it given them all."""
        part = self.part_of(processor)
        options = {name: getattr(part, name, None) for name in part.valid_kwargs.__annotations__}
        options |= getattr(processor, "videos_kwargs", None) or {}
        if not (size.fps and (options.get("do_sample_frames") or _samples_for_chats(processor))):
            return list(range(size.frames))
        try:
            kept = [int(number) for number in part.sample_frames(**options | {"metadata": size.metadata()})]
        except (ValueError, ZeroDivisionError) as error:
            raise BadRow(f"the processor cannot sample a video's frames: {str(error).rstrip('.')}.") from None
        if not kept:
            raise BadRow(f"the processor samples none of a video's {size.frames} frames. Give it a longer one.")
        return kept


def _samples_for_chats(processor: Any) -> bool:
    """Some processors turn sampling on only in `apply_chat_template`. Forbidding it there then changes the ids."""
    with _ASKING:
        if processor not in _SAMPLES_FOR_CHATS:
            _SAMPLES_FOR_CHATS[processor] = _ids_of_a_chat(processor) != _ids_of_a_chat(
                processor, do_sample_frames=False
            )
    return _SAMPLES_FOR_CHATS[processor]


def _ids_of_a_chat(processor: Any, **options: Any) -> Any:
    size = VideoSize(12, 12.0, 64, 64)
    part = {"type": "video", "video": np.zeros((size.frames, size.height, size.width, 3), np.uint8)}
    options["video_metadata"] = [size.metadata(list(range(size.frames)))]
    with suppress(Exception):  # it may have no template, or want more frames
        return processor.apply_chat_template(
            [{"role": "user", "content": [part]}], tokenize=True, processor_kwargs=options
        )


def _frame_rate(stream: Any, times: list[Any]) -> float:
    """The header's, unless the frames' times gainsay it, as those of a screen recording do."""
    stated = float(stream.average_rate or stream.guessed_rate)
    seconds = 0 if None in times else float((max(times) - min(times)) * stream.time_base)
    found = (len(times) - 1) / seconds if seconds else stated
    return stated if math.isclose(found, stated, rel_tol=0.2) else found


def _size_of_images(reference: str, sizes: list[tuple[int, int]]) -> VideoSize:
    if len(set(sizes)) > 1:
        raise BadRow(f"the frames of the video {name_of(reference)} differ in size. Resize them all to one size.")
    return VideoSize(len(sizes), None, *sizes[0])


def _quarter_turns(frame: Any) -> int:
    """Phones store a video as their sensor lay, with the turn that makes it upright."""
    return round(frame.rotation / 90)


def _upright(frame: Any, size: VideoSize, to_rgb: Callable[..., Any]) -> np.ndarray:
    turns = _quarter_turns(frame)
    width, height = (size.height, size.width) if turns % 2 else (size.width, size.height)
    return np.rot90(to_rgb(frame, width, height).to_ndarray(), turns)
