"""Writes the files of this folder: coloured shapes, tones that rise or fall, and a dot that moves."""

import json
import wave
from itertools import product
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent


def shapes():
    for colour, shape in product(("red", "green", "blue", "yellow"), ("circle", "square")):
        image = Image.new("P", (256, 64), "white")
        draw = ImageDraw.Draw(image)
        (draw.ellipse if shape == "circle" else draw.rectangle)((104, 8, 152, 56), colour)
        image.save(FOLDER / (name := f"{colour}_{shape}.png"))
        yield row("<image>What is this?", f"A {colour} {shape}.", images=[name])


def tones(rate=8000, seconds=0.5):
    for pitch, (verb, factor) in product((300, 450, 600, 900), {"rises": 2, "falls": 0.5}.items()):
        pitches = np.geomspace(pitch, pitch * factor, round(rate * seconds))
        with wave.open(str(FOLDER / (name := f"{pitch}_{verb}.wav")), "wb") as file:
            file.setparams((1, 1, rate, 0, "NONE", ""))
            file.writeframes((128 + 64 * np.sin(2 * np.pi * np.cumsum(pitches) / rate)).astype(np.uint8).tobytes())
        yield row("<audio>Does the tone rise or fall?", f"It {verb}.", audios=[name])


def moves(frames=12):
    directions = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
    for colour, (direction, (across, down)) in product(("red", "blue"), directions.items()):
        with av.open(str(FOLDER / (name := f"{colour}_{direction}.mp4")), "w") as file:
            stream = file.add_stream("libx264", rate=4, width=64, height=64)
            for step in np.linspace(-22, 22, frames):
                image = Image.new("RGB", (64, 64), "white")
                ImageDraw.Draw(image).circle((32 + across * step, 32 + down * step), 7, colour)
                file.mux(stream.encode(av.VideoFrame.from_image(image)))
            file.mux(stream.encode())
        yield row("<video>Which way does the dot move?", f"It moves {direction}.", videos=[name])


def row(question, answer, **media):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **media}


if __name__ == "__main__":
    for rows in (shapes, tones, moves):
        (FOLDER / f"{rows.__name__}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows()))
