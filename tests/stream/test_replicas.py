"""Streams on real ranks: resumed on more and on fewer, and under a mesh that makes two ranks one replica."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
from accelerate import Accelerator

from tests.processes import SCRIPTS, fork_ranks, python
from tests.scripts import replicas


def results_of(job):
    return [json.loads(file.read_text()) for file in sorted(Path().glob(f"{job}-*.json"))]


def steps(by_rank, batches_in_step=1):
    """The rows of each step, rank after rank. Batches that carry no loss have none."""
    batches = [[tuple(row) for own in step for row in own if row] for step in zip(*by_rank, strict=True)]
    return [list(chain(*batches[at : at + batches_in_step])) for at in range(0, len(batches), batches_in_step)]


def loop_steps(loops, batches_in_step=1):
    return steps([[rows for rows, _ in loop] for loop in loops], batches_in_step)


def test_two_ranks_resume_on_one_and_on_three_and_share_batches_under_a_mesh(llama2):
    llama2.save_pretrained("tokenizer")
    fork_ranks(2, SCRIPTS / "replicas.py", "first_start", "tokenizer")
    two = results_of("first_start")
    trainer, loop = steps(rank["trainer"] for rank in two), loop_steps(rank["loop"] for rank in two)
    assert len(trainer) == 8 and trainer == loop[:8] and {len(step) for step in trainer} == {6}

    state = two[0]["loop"][2][1]
    fork_ranks(3, SCRIPTS / "replicas.py", "resumed", "tokenizer", json.dumps(state))
    three = results_of("resumed")
    assert steps(rank["trainer"] for rank in three) == trainer[3:]
    assert steps([replicas.trained(llama2, (0, 3, 2), "out/checkpoint-3")]) == trainer[3:]
    whole_steps = next(number for number, step in enumerate(loop) if len(step) < 6)  # before a lane runs out
    alone = replicas.looped(Accelerator(cpu=True), llama2, 0, 3, state)
    for other in (loop_steps(rank["loop"] for rank in three), loop_steps([alone], 2)):
        assert whole_steps > 20 and other[: whole_steps - 4] == loop[3 : whole_steps - 1]
        assert Counter(chain(*other)) == Counter(chain(*loop[3:]))

    for number, left in enumerate((3, 2, 1)):
        assert loop_steps(rank["loop's last steps"][number] for rank in two) == loop[-left:]
    assert Counter(chain(*loop_steps(rank["loop's last steps, changed"] for rank in two))) == Counter(chain(*loop[-3:]))

    one_replica = loop_steps([replicas.looped(Accelerator(cpu=True), llama2, 0, 3)])
    for rank in two:
        assert loop_steps([rank["own rank"]]) == one_replica
        for own in (rank["tp"], rank["cp"]):
            assert loop_steps([own["loop"]]) == one_replica
            assert steps([own["trainer"]]) == one_replica[:8] and steps([own["resumed"]]) == one_replica[3:8]
            assert steps([own["resumed again"]]) == one_replica[6:8]
        assert rank["indexed"][0] == rank["indexed"][1] and len(rank["indexed"][0]) == 1


@pytest.mark.gpu
def test_the_ranks_of_a_parallelism_config_get_the_same_batches(llama2):
    llama2.save_pretrained("tokenizer")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"
    result = python(*launcher, SCRIPTS / "replicas.py", "on_gpus", "tokenizer")
    assert result.returncode == 0, result.stderr[-4000:]
    expected = [replicas.rows_of(batch) for batch in replicas.data_of(llama2).train_dataloader(3)][:8]
    assert [steps([own]) for rank in results_of("on_gpus") for own in rank.values()] == [expected] * 4
