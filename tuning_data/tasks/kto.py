"""Stage kto: the model learns from single replies that were judged good or bad."""

from tuning_data.encode.examples import Examples
from tuning_data.encode.reply_encoders import ReplyEncoder
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.tasks.task import TextTask


class JudgedReplyEncoder(ReplyEncoder):
    """A pair gives two examples: its chosen reply as good, and its rejected one as bad."""

    def encode(self, record: Record) -> Examples:
        labels = {"chosen": True, "rejected": False} if "chosen" in record else {"completion": record["label"]}
        judged = [record | {"completion": record[side], "label": label} for side, label in labels.items()]
        examples = Examples([], [self._for_trainer(each, "completion") | {"label": each["label"]} for each in judged])
        examples.sequences += (self._reply(each, "completion", examples) for each in judged)
        return self._refusing_control_tokens(examples)


class JudgedTuning(TextTask):
    """Rows are `prompt`, `completion` and `label`."""

    records = RecordReader.judged
    encoder = JudgedReplyEncoder
    trainers = ("kto",)


TASK = JudgedTuning
