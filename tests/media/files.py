"""Small images, sounds and videos."""

import io
import wave
from pathlib import Path

import av
import numpy as np
from PIL import Image


def image(path, width=40, height=30, seed=0, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return str(path)


def tone(seconds, rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)


def wav(path, *channels, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, axis=1) * 32768).round().astype("<i2").tobytes())
    return str(path)


def encoded_sound(path, codec, samples, rate=48_000, bits=128_000, **options):
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono", bit_rate=bits)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode())
    return str(path)


def video(path, frames=12, fps=4, width=64, height=32, codec="mpeg4", seed=0, turn=0, gap=1, **options):
    rng = np.random.default_rng(seed)
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, rate=fps, width=width, height=height, pix_fmt="yuv420p")
        if turn:
            stream.set_display_rotation(turn)
        for number in range(frames):
            pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = number * gap
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def all_frames(path):
    with av.open(io.BytesIO(Path(path).read_bytes())) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def samples_of(path):
    """Of a WAV with one channel."""
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768
