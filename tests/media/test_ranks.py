"""With sharded weights, every rank must run every tower in each step."""

import json
import math
from pathlib import Path

import pytest
import torch
from accelerate import ParallelismConfig

from tests.media.families import family
from tests.media.rows import mixed_chats
from tests.processes import SCRIPTS, fork_two
from tests.samples import arguments, chats
from tuning_data import ConfigError


def test_a_rank_without_media_keeps_in_step_and_changes_no_gradient(of):
    kinds = {"llava": ("image",), "qwen2_audio": ("audio",), "qwen3_vl": ("image", "video")}
    rows = {name: mixed_chats(3, own)[::2] for name, own in kinds.items()}
    Path("rows.json").write_text(json.dumps(rows))
    Path("longest.txt").write_text(str(max(map(len, of("qwen3_vl", rows["qwen3_vl"]).train_dataset["input_ids"]))))
    fork_two(SCRIPTS / "two_ranks_with_media.py")
    results = json.loads(Path("results.json").read_text())
    assert max(results["errors"]) < 1e-4 and results["losses"] == pytest.approx([math.log(2), 0.5])
    assert "Only some prompts have images" in results["refusal"]


@pytest.mark.parametrize(
    ("keys", "columns", "features"),
    [
        ({}, {}, set()),
        ({"streaming": True}, {}, {"pixel_values", "pixel_values_videos"}),
        ({"streaming": True}, {"videos": None}, {"pixel_values"}),
    ],
)
def test_only_media_that_rows_may_have_get_a_stand_in(of, monkeypatch, caplog, keys, columns, features):
    data = of("qwen3_vl", {"path": chats(2), "columns": columns}, **keys)
    rows = list(data.train_dataset)
    monkeypatch.setattr("tuning_data.adapters.serving.has_other_ranks", lambda: True)
    batch = data.collator(rows)
    assert {name for name in batch if name.startswith("pixel")} == features
    assert (batch["labels"] != -100).sum() == sum(label != -100 for row in rows for label in row["labels"])
    model = family("qwen3_vl").model()
    assert torch.isfinite(model(**batch).loss)
    data.trainer_kwargs(model, arguments(max_steps=1))
    assert ("save that work with `columns: {images: null" in caplog.text) == bool(features)


def test_a_line_with_media_is_not_split_among_devices(of):
    args = arguments()
    args.parallelism_config = ParallelismConfig(cp_size=2)
    with pytest.raises(ConfigError, match="images are refused, as context and sequence parallelism"):
        of("llava", mixed_chats(3)).trainer_kwargs(family("llava").model(), args)


def test_media_whose_features_have_one_name_never_meet_in_a_batch(of, monkeypatch):
    """SmolVLM2 takes a video for a run of images."""
    processor = family("qwen3_vl").processor
    call = type(processor).__call__

    def with_one_name(self, **keys):
        return {name.removesuffix("_videos"): own for name, own in call(self, **keys).items()}

    monkeypatch.setattr(type(processor), "__call__", with_one_name)
    images, videos = (mixed_chats(2, (kind,)) for kind in ("image", "video"))
    with pytest.raises(ConfigError, match="images and videos the same names or tokens"):
        of(processor, images + videos).train_dataloader(1)
    with pytest.raises(ConfigError, match="the same names or tokens"):
        list(of(processor, images + videos, streaming=True).train_dataloader(4))
    data = of(processor, videos, streaming=True)
    rows = list(data.train_dataset)
    monkeypatch.setattr("tuning_data.adapters.serving.has_other_ranks", lambda: True)
    assert all(len(data.collator([row]).keys() & {"image_grid_thw", "video_grid_thw"}) == 1 for row in rows)
