"""Runs a task over a stream: rows are read, tokenized and planned a buffer at a time, and nothing is cached.

A worked example. A recipe streams `a.jsonl` at weight 3 and `b.jsonl` at weight 1, with `buffer_size: 4096`. It first
starts on two ranks that have two DataLoader workers each, and batches of 8.

1. That makes four *lanes*, which take turns of 8 rows to fill one sequence of *slots* (`lanes.py`). Each lane has its
   own share of the rows, and none waits for another.
2. A lane has a `DatasetReader` for each dataset (`dataset_reader.py`). Both files are small, so all lanes open the
   same parts of them, and lane 1 keeps rows 1, 5, 9 and so on. It tokenizes 512 of them at a time, which is a *chunk*.
3. The lane fills a *buffer* (`buffers.py`) with 3,072 examples of `a` and 1,024 of `b`, and has `plan/` shuffle and
   pack them. Say that this gives 900 rows. Once those are served, it fills the next buffer.
4. Each of the four *workers* makes every fourth batch (`stream.py`), and so needs one lane.
5. A checkpoint is saved after 4,000 slots. Its *position* (`position.py`) says so, and has a *mark* for each lane: "the
   buffer in use began after row 900, when the readers' cursors were here".
6. The run resumes on three ranks, which deal out batches from slot 4,000 on. Each finds that it needs all four lanes.
   For each it puts the cursors back, makes that one buffer again, and takes the rows of its own slots.

`prepare.py` is the way in. The worker is always given by the caller: `adapters/` has it from Accelerate and the
DataLoader.
"""
