"""Stage rm: a reward model learns to score the chosen reply above the rejected one."""

from tuning_data.encode.examples import Examples
from tuning_data.encode.pretokenized import token_ids
from tuning_data.encode.reply_encoders import PairEncoder
from tuning_data.encode.tokenizer.texts import Tokens
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import CutRule
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.columns import PairRows
from tuning_data.tasks.task import Task


class RewardPairEncoder(PairEncoder):
    """Each side is the prompt with one reply, or the ids that the row gives."""

    def encode(self, record: Record) -> Examples:
        examples = Examples([], [{"margin": record["margin"]}] if "margin" in record else ())
        for side in ("chosen", "rejected"):
            if f"{side}_ids" in record:
                ids = token_ids(record[f"{side}_ids"], f"{side}_ids", self._vocabulary_size)
                examples.sequences.append(Tokens(ids.tolist(), ()))
            else:
                examples.sequences.append(self._reply(record, side, examples))
        return examples


class RewardModelling(Task):
    """Rows are `chosen_ids` and `rejected_ids`, with a `margin` if any row has one."""

    records = RecordReader.reward_pair
    encoder = RewardPairEncoder
    cut_rule = CutRule(reason="chosen equals rejected")
    common_prefixes = "of pairs"
    collator = "PairwiseCollator"
    trainers = ("reward",)
    sides = "chosen", "rejected"

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        return PairRows(store, plan, ("chosen_ids", "rejected_ids"))


TASK = RewardModelling
