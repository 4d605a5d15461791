"""Stage dpo: the model learns to prefer the chosen reply to the rejected one."""

from tuning_data.encode.examples import Examples
from tuning_data.encode.reply_encoders import PairEncoder
from tuning_data.plan.planner import CutRule
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.tasks.task import TextTask


class PreferenceEncoder(PairEncoder):
    """Each side is the prompt with one reply."""

    def encode(self, record: Record) -> Examples:
        examples = Examples([], [self._for_trainer(record, "chosen", "rejected")])
        examples.sequences += (self._reply(record, side, examples) for side in ("chosen", "rejected"))
        return self._refusing_control_tokens(examples)


class PreferenceTuning(TextTask):
    """Rows are `prompt`, `chosen` and `rejected`."""

    records = RecordReader.pair
    encoder = PreferenceEncoder
    # The trainer drops a prompt that fills the row, even if one side ends with the prompt.
    cut_rule = CutRule(prompt_must_leave_room=True, reason="chosen equals rejected")
    common_prefixes = "of pairs"
    trainers = "dpo", "orpo", "cpo"
    sides = "chosen", "rejected"


TASK = PreferenceTuning
