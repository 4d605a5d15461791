"""Sound, as one channel at the processor's sampling rate."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from tuning_data.media.medium import Medium
from tuning_data.media.references import Unreadable
from tuning_data.media.tracks import opened_track, pyav
from tuning_data.store.block import RowFlag


class Audio(Medium):
    """A size is the number of samples."""

    kind, column, flag = "audio", "audios", RowFlag.HAS_AUDIO
    singular, plural = "an audio clip", "audio clips"
    processor_parts = "audio_processor", "feature_extractor"

    def rate(self, processor: Any) -> int:
        return self.part_of(processor).sampling_rate

    def measure(self, reference: str, processor: Any) -> int:
        return sum(map(len, _runs_of_samples(reference, self.rate(processor), None)))

    def load(self, reference: str, processor: Any, media_dir: str | None = None) -> np.ndarray:
        return np.concatenate(list(_runs_of_samples(reference, self.rate(processor), media_dir)))

    def blank(self, size: int, processor: Any) -> np.ndarray:
        return np.zeros(size, np.float32)

    def noise(self, rng: np.random.Generator, scale: int, processor: Any) -> np.ndarray:
        return rng.uniform(-0.5, 0.5, scale * self.rate(processor) // 2).astype(np.float32)

    def arguments(self, loaded: list[list[Any]], processor: Any) -> dict[str, Any]:
        clips = [clip for own in loaded for clip in own]
        return {"audio": clips, "audio_kwargs": {"sampling_rate": self.rate(processor)}}


def _runs_of_samples(reference: str, rate: int, media_dir: str | None) -> Iterator[np.ndarray]:
    with opened_track(reference, "audio", media_dir) as track:
        resampler, samples = pyav().AudioResampler("fltp", rate=rate), 0
        for frame in chain(track.frames(), [None]):  # None has the resampler give up what it still holds
            for resampled in resampler.resample(frame):
                # The mean, as Transformers takes it. FFmpeg's own mix of two channels is louder.
                run = resampled.to_ndarray().mean(axis=0)
                if not np.isfinite(run).all():
                    raise Unreadable("some samples are not numbers")
                samples += len(run)
                yield run
        if not samples:
            raise Unreadable("it holds no sound")
