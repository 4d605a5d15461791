import pickle

import pytest
import torch

from tuning_data import DataError
from tuning_data.collators import PackedCollator, PaddedCollator


def test_padding_is_masked_by_position():
    batch = PaddedCollator(pad_token_id=2)([{"input_ids": [5, 6, 2]}, {"input_ids": torch.tensor([7, 2])}])
    assert batch["labels"].tolist() == [[5, 6, 2], [7, 2, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_a_packed_batch_carries_what_flash_attention_needs():
    collator = pickle.loads(pickle.dumps(PackedCollator(pad_token_id=0)))
    batch = collator(
        [{"input_ids": [1, 2, 3, 4, 5], "seq_lengths": [2, 3]}, {"input_ids": [6, 7, 8], "seq_lengths": [3]}]
    )
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2], [0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, 2, -100, 4, 5], [-100, 7, 8, -100, -100]]
    assert batch["seq_idx"].tolist() == [[0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 2, 5, 8, 10]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_q"], batch["use_cache"]) == (torch.int32, 3, False)
    assert "attention_mask" not in batch


@pytest.mark.parametrize("kind", [PackedCollator, PaddedCollator])
def test_a_row_cut_behind_our_back_is_refused(kind):
    with pytest.raises(DataError, match="cut it"):
        kind(0)([{"input_ids": [1, 2, 3], "labels": [1, 2, 3], "seq_lengths": [2, 3]}])


@pytest.mark.parametrize("length", [6, 100_000])
def test_a_batch_from_a_worker_equals_one_made_here(length):
    rows, collator = [{"input_ids": list(range(length)), "seq_lengths": [2, length - 2]}], PackedCollator(0)
    (sent,), made = torch.utils.data.DataLoader(rows, collate_fn=collator, num_workers=1), collator(rows)
    assert type(sent) is type(made) is dict and list(sent) == list(made)
    torch.testing.assert_close(sent, made)
