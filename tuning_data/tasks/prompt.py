"""Stage prompt: the model writes replies itself, and learns from their rewards, as in GRPO."""

from typing import Any

from tuning_data.encode.examples import Examples
from tuning_data.encode.reply_encoders import ReplyEncoder
from tuning_data.encode.tokenizer.texts import Text
from tuning_data.errors import BadRow, Dropped
from tuning_data.plan.planner import CutRule
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.tasks.task import TextTask


class PromptEncoder(ReplyEncoder):
    """The sequence is the prompt as the model will be given it, through the generation prompt."""

    def identity(self, record: Record) -> Any:
        """Its other columns do not make it another prompt, but its images do."""
        return [record["prompt"], record["images"]] if self.reads_files and "images" in record else record["prompt"]

    def encode(self, record: Record) -> Examples:
        if not record["prompt"]:
            raise Dropped("empty prompt")
        served = self._for_trainer(record)
        name = "tools" if "tools" in served else "chat_template_kwargs" if "chat_template_kwargs" in record else None
        if name and isinstance(record["prompt"], list):
            raise BadRow(
                f"GRPO and RLOO do not show a row's `{name}` to the chat template. Pass `{name}` to the trainer "
                f"instead, and set `columns: {{{name}: null}}`."
            )
        examples = Examples([], [record | served])
        if isinstance(record["prompt"], str):
            examples.sequences.append(Text(record["prompt"], opened=True))
            return examples
        row = self.chats.render_whole(record["prompt"], record, [], prompt=True)
        self._expand_media(row, record, examples)
        row.spans = [0, len(row.text)]
        examples.sequences.append(self._sequence(row, examples))
        return self._refusing_control_tokens(examples)


class Prompting(TextTask):
    """Rows are `prompt`, and whatever other columns the source has for the reward functions."""

    records = RecordReader.prompt_only
    encoder = PromptEncoder
    cut_rule = CutRule(keeps="nothing")  # a prompt without its end is no prompt
    trainers = "grpo", "rloo"


TASK = Prompting
