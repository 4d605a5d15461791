"""Runs a task over a stream: rows are read, tokenized and planned a buffer at a time, and nothing is cached.

A worked example. A recipe streams `a.jsonl` at weight 3 and `b.jsonl` at weight 1, with `buffer_size: 4096`, to two
ranks that have two DataLoader workers each.

1. That makes four *lanes* (`lanes.py`). Each has its own share of the rows, and none waits for another.
2. A lane has a `DatasetReader` for each dataset (`dataset_reader.py`). Both files are small, so all lanes open the
   same parts of them, and lane 1 keeps rows 1, 5, 9 and so on. It tokenizes 512 of them at a time, which is a *chunk*.
3. The lane fills a *buffer* (`buffers.py`) with 3,072 examples of `a` and 1,024 of `b`, and has `plan/` shuffle and
   pack them. Say that this gives 900 rows. `stream.py` serves those, and then fills the next buffer.
4. A checkpoint is saved when the trainer has had 1,000 rows from this lane. Its *position* (`position.py`) says: "the
   buffer in use began after row 900, when the readers' cursors were here; and 1,000 rows have been served".
5. To resume, the lane puts the cursors back, makes that one buffer again, and skips its first 100 rows.

`prepare.py` is the way in. The lane is always given by the caller: `adapters/` asks the trainer or the DataLoader.
"""
