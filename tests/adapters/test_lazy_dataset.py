import pickle
import shutil

import datasets
import torch
from torch.utils.data import DataLoader

from tests.samples import first_ids, numbered


def test_the_dataset_behaves_as_any_other(make):
    dataset = make(numbered(9, 3), packing=True, max_length=6).train_dataset
    rows = list(dataset)
    dataset.save_to_disk("copy")
    same = [
        pickle.loads(pickle.dumps(dataset)),
        datasets.load_from_disk("copy"),
        dataset.map(dict),
        dataset.flatten_indices(),
    ]
    assert isinstance(dataset, datasets.Dataset) and all(each.to_list() == rows for each in same)
    assert dataset.select([3, 1]).to_list() == [rows[3], rows[1]] and dataset[-1] == rows[-1]
    assert dataset.with_format("torch")[0]["labels"].tolist() == rows[0]["labels"]
    assert len(dataset.filter(lambda row: len(row["seq_lengths"]) == 2)) == 4
    assert dataset.rename_column("labels", "x").remove_columns("input_ids")[0].keys() == {"x", "seq_lengths"}
    assert datasets.concatenate_datasets([dataset, dataset]).to_list() == rows * 2


def test_a_loader_serves_a_dataset_that_was_reordered_or_formatted(make):
    dataset = make(numbered(4)).train_dataset

    def batch(dataset):
        return next(iter(DataLoader(dataset, 4, collate_fn=list)))

    assert first_ids(batch(dataset.select([3, 1]))) == [103, 101]
    assert isinstance(batch(dataset.with_format("torch"))[0]["labels"], torch.Tensor)
    assert batch(dataset.remove_columns("labels"))[0].keys() == {"input_ids"}


def test_looking_at_a_dataset_reads_no_rows(make):
    dataset = pickle.loads(pickle.dumps(make(numbered(4)).train_dataset))
    shutil.rmtree("cache")
    assert repr(dataset.remove_columns("labels").data) == "LazyTable(['input_ids'], 4 rows)"
    assert dataset[:0] == {"input_ids": [], "labels": []}
