"""TRL's trainers make their own batches. With sharded weights, all ranks must run the vision tower for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tuning_data.adapters.distributed import has_other_ranks
from tuning_data.adapters.image_columns import has_rows_without_images
from tuning_data.adapters.parallelism import shards_weights, width_multiple
from tuning_data.adapters.serving import Serving
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.errors import ConfigError
from tuning_data.media import IMAGES
from tuning_data.media.processor import OF_TEXT, MediaProcessor


def arguments_for_images(serving: Serving, model: Any, args: Any, processor: Any) -> dict[str, Any]:
    if not (serving.media and has_other_ranks()):
        return {}
    if not (trainer := trainer_of(serving.task, args)).generates:
        collator = _own_collator(processor, args, width_multiple(model, args), is_judged=trainer.scores != "pairs")
        return {"data_collator": WithStandIn(collator, processor)}
    if shards_weights(model, args) and any(map(has_rows_without_images, serving.known_rows)):
        raise ConfigError(
            "Only some prompts have images. With sharded weights, a rank whose prompts have none would skip the "
            "vision tower, and the job would hang. Train prompts with and without images in separate runs, or turn "
            "sharding off."
        )
    return {}


def _own_collator(processor: Any, args: Any, multiple: int | None, *, is_judged: bool) -> Any:
    """The one that the trainer would make."""
    options = {"processor": processor, "max_length": args.max_length, "pad_to_multiple_of": multiple}
    if is_judged:
        from trl.trainer.kto_trainer import DataCollatorForVisionUnpairedPreference

        return DataCollatorForVisionUnpairedPreference(**options, calculate_kl=args.loss_type != "apo_zero_unpaired")
    from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

    return DataCollatorForVisionPreference(**options)


@dataclass
class WithStandIn:
    """Gives a batch that has no image a small one, as padding, so that every rank runs the vision tower."""

    collator: Callable[[Sequence[Any]], Any]
    processor: Any

    def __call__(self, rows: Sequence[Any]) -> Any:
        lacks_images, batch = not any(row["images"] for row in rows), self.collator(rows)
        if not lacks_images:
            return batch
        shape = len(batch["input_ids"]), self._stand_in["input_ids"].shape[1]
        for name, own in list(batch.items()):
            if own.ndim == 2:
                tail = own.new_zeros(shape)
                if name.endswith("input_ids"):  # KTO has a second set of lines
                    tail[1:], tail[0] = self.processor.tokenizer.pad_token_id, self._stand_in["input_ids"][0]
                batch[name] = torch.cat([own, tail], dim=1)
        return {**batch, **{name: own for name, own in self._stand_in.items() if name not in OF_TEXT}}

    @cached_property
    def _stand_in(self) -> Any:
        processor = MediaProcessor(self.processor)
        return processor.tensors([processor.noise(IMAGES)[0]])
