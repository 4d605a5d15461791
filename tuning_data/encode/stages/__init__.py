"""What each stage makes of a record: examples, each of one sequence or a pair."""

from tuning_data.config import Stage
from tuning_data.encode.stages.alignment import Judged, Preferences, Prompts, RewardPairs
from tuning_data.encode.stages.base import StageEncoder
from tuning_data.encode.stages.documents import Documents, DocumentsToDenoise
from tuning_data.encode.stages.seq2seq import SourceAndTarget
from tuning_data.encode.stages.supervised import Supervised

_ENCODERS: dict[Stage, type[StageEncoder]] = {
    "pt": Documents,
    "ul2": DocumentsToDenoise,
    "sft": Supervised,
    "rm": RewardPairs,
    "dpo": Preferences,
    "kto": Judged,
    "prompt": Prompts,
}


def encoder_of(stage: Stage, *, encoder_decoder: bool) -> type[StageEncoder]:
    return SourceAndTarget if stage == "sft" and encoder_decoder else _ENCODERS[stage]
