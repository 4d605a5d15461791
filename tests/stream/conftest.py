import pytest

from tuning_data.tasks.sft import SupervisedEncoder


@pytest.fixture
def stream(make, llama2):
    return lambda dataset=None, **keys: make(dataset, **{"tokenizer": llama2, "streaming": True} | keys)


@pytest.fixture
def encoded(monkeypatch):
    """The rows that this process tokenizes."""
    rows, encode = [], SupervisedEncoder.encode
    monkeypatch.setattr(SupervisedEncoder, "encode", lambda self, record: rows.append(record) or encode(self, record))
    return rows
