"""Stage ul2 for a decoder-only model, which reads the masked text and then writes the spans in the same row."""

from tuning_data.tasks.ul2 import Denoising


class DecoderDenoising(Denoising):
    """Its line in `config/stages.py` says that it has no encoder, which the lengths and the collator follow."""

    trainers = "sft", "trainer"


TASK = DecoderDenoising
