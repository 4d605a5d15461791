"""`python -m benchmarks [NAME...]` prints each figure beside its peer's from the same run, as a Markdown table."""

import argparse
import filecmp
import json
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, islice, pairwise, product
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import corpus, lines, media
from benchmarks.common import tiny_model, tokenizer_with
from benchmarks.lines import Line
from benchmarks.measure import call, run

SMOL, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small"
NEEDS = {"pairs": "demo_data", "short_rows": "demo_data", "tokenizers": "tokenizers"}


@dataclass
class Bench:
    """Each public method is a benchmark, and yields lines of: the work, ours, the peer's, and the ratio."""

    files: Path
    scratch: Path
    runs: int
    llama_factory: str | None
    demo_data: Path | None
    other_tokenizers: list[str]
    _numbers: Iterator[int] = field(default_factory=count)

    def traces(self) -> Iterator[Line]:
        texts = [message["content"] for row in self._rows("chat_5k.jsonl") for message in row["messages"]]
        keys = self._small_work(islice(corpus.traces(texts, random.Random(0)), 2), texts)
        packs = {"template": "qwen3", "max_length": 8192}
        ours, peer, patched = self._medians(
            call("steps", "replies", **keys, **packs, shares=True),
            call("steps", "row_for_each_reply", **keys),
            call("steps", "patched_template", **keys),
        )
        *cells, ratio = lines.same_step("A step of agent traces", ours, "a row for each reply", peer)
        yield (*cells, f"{ratio}; ours are {ours['tokens'] / peer['distinct']:.3f} of the distinct prefixes")
        yield lines.step("The same", ours, "TRL's patched template, which trains otherwise", patched)

    def long_packs(self) -> Iterator[Line]:
        yield self._packs("A step of chats in packs of 8,192", self._rows("chat_5k.jsonl"), 8192, 2)

    def pairs(self) -> Iterator[Line]:
        rows = self._demo_rows("dpo_en_demo.json")
        texts = [each["value"] for row in rows for each in (*row["conversations"], row["chosen"], row["rejected"])]
        keys = self._small_work(rows, texts)
        for stage, peer in (("dpo", "DPOTrainer"), ("rm", "RewardTrainer")):
            sides = self._medians(*(call("steps", "pairs", **keys, stage=stage, shares=on) for on in (True, False)))
            yield lines.same_step(f"A step of {stage}, 4 pairs", sides[0], f"stock `{peer}`", sides[1])

    def short_rows(self) -> Iterator[Line]:
        rows = [
            {"messages": [{"role": role, "content": text.strip()} for role, text in zip(("user", "assistant"), texts)]}
            for row in self._demo_rows("alpaca_en_demo.json")
            for texts in [(f"{row['instruction']}\n{row['input']}", row["output"])]
        ]
        yield self._packs("A step of Alpaca rows in packs of 1,024", rows, 1024, 8)

    def tracking(self) -> Iterator[Line]:
        rows, files = self._rows("chat_5k.jsonl"), [self.scratch / "a.jsonl", self.scratch / "b.jsonl"]
        for first, file in enumerate(files):
            corpus.write_jsonl(file, rows[first:400:2])
        # Freed memory is kept, or page faults would take half of a step, and vary by more than is to be measured.
        env = "env", "MALLOC_ARENA_MAX=1", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={8 << 30}"
        for trainer in ("SFTTrainer", "Trainer"):
            (own,) = self._medians([*env, *call("tracking", "step", files=files, tokenizer=SMOL, trainer=trainer)])
            yield (
                f"A step of `{trainer}` with `track`",
                f"{own['seconds']:.3f} s; {own['rows']:,.0f} bytes of origins and {own['text']:,.0f} of text",
                f"without: {own['untracked']:.3f} s",
                f"{own['seconds'] / own['untracked']:.3f} times",
            )

    def chat(self) -> Iterator[Line]:
        keys = {"file": self.files / "chat.jsonl", "tokenizer": SMOL}
        peers = {"TRL": call("peers", "prepare", **keys)}
        if self.llama_factory:
            peers["LLaMA-Factory"] = call("llama_factory", "prepare", self.llama_factory, **keys)
        ours, *theirs = self._medians(call("ours", "prepare", **keys), *peers.values())
        for name, peer in zip(peers, theirs):
            yield lines.prepared(f"Chat to a packed `tokenized_path` ({ours['fill']:.2%} full)", ours, name, peer)
        for key, change in (
            ("saved", "from `tokenized_path`"),
            ("cached", "from the cache"),
            ("replanned", "with another `max_length`"),
            ("reweighted", "as two datasets with weights"),
        ):
            yield (
                f"Second start, {change}",
                f"{ours[key]:.2f} s",
                f"cold: {ours['seconds']:.1f} s",
                f"{ours[key] / ours['seconds']:.2f} of it",
            )
        own, peer = (self._memory(command) for command in (call("ours", "prepare", **keys, check=False), peers["TRL"]))
        yield "Peak memory of the cold run", f"{own:,.0f} MB", f"TRL: {peer:,.0f} MB", f"{own / peer:.2f} of it"

    def decontamination(self) -> Iterator[Line]:
        exam = self.scratch / "exam.jsonl"
        corpus.write_jsonl(exam, corpus.exam([row["text"] for row in self._rows("pt.jsonl")], random.Random(0)))
        for work, file, stage in (("Chat", "chat.jsonl", "sft"), ("Text", "pt.jsonl", "pt")):
            keys = {"file": self.files / file, "tokenizer": SMOL, "stage": stage}
            ours, plain = self._medians(
                *(call("ours", "decontaminate", **keys, benchmarks=own) for own in ([exam], []))
            )
            work += f" with `decontaminate` of {exam.stat().st_size / 1e6:.1f} MB, which drops {ours['dropped']:,} rows"
            yield lines.times(work, ours, "without", plain)
            yield lines.times("Its second start", {"seconds": ours["cached"]}, "without", {"seconds": plain["cached"]})

    def templates(self) -> Iterator[Line]:
        for work, file, tokenizer, template in (
            ("With Qwen3's template", "chat.jsonl", SMOL, "qwen3"),
            ("With Qwen3's template and tool calls", "tools.jsonl", SMOL, "qwen3"),
            ("With a Llama 2 style tokenizer", "chat_30k.jsonl", self.files / "llama2", "mistral"),
        ):
            keys = {"file": self.files / file, "tokenizer": tokenizer, "template": template}
            ours, peer = self._medians(call("ours", "prepare", **keys), call("peers", "prepare", **keys))
            yield lines.prepared(work, ours, "TRL", peer)

    def tokenizers(self) -> Iterator[Line]:
        names = SMOL, *self.other_tokenizers
        file = self.files / "chat.jsonl"
        usual, *others = self._medians(*(call("ours", "prepare", file=file, tokenizer=name) for name in names))
        for name, own in zip(self.other_tokenizers, others):
            yield lines.times(f"Chat with the tokenizer of {Path(name).name}", own, "SmolLM2's", usual)

    def varied_traces(self) -> Iterator[Line]:
        file, texts = self.scratch / "traces.jsonl", [row["text"] for row in self._rows("pt.jsonl")]
        corpus.write_jsonl(file, islice(corpus.varied_traces(texts, random.Random(0)), 10_000))
        tokenizer = next((name for name in self.other_tokenizers if "qwen" in name.lower()), SMOL)
        keys = {"file": file, "tokenizer": tokenizer, "template": "qwen2_5"}
        ours, peer = self._medians(call("ours", "prepare_whole", **keys), call("peers", "apply_template", **keys))
        if ours["ids"] != peer["ids"]:
            raise SystemExit("Our ids differ from those of `apply_chat_template`.")
        work = f"10,000 varied agent traces, with the tokenizer of {Path(tokenizer).name}"
        yield lines.faster(work, ours, "a loop over `apply_chat_template`", peer)

    def dpo_starts(self) -> Iterator[Line]:
        chats, model = [row["messages"] for row in self._rows("chat.jsonl")], self.scratch / "model"
        tiny_model(tokenizer := tokenizer_with(SMOL)).save_pretrained(model)
        tokenizer.save_pretrained(model)
        pairs = [{"prompt": own[:1], "chosen": own[1:2], "rejected": other[1:2]} for own, other in pairwise(chats)]
        files = {count: self.scratch / f"{count}.jsonl" for count in (30_000, 50)}
        for size, file in files.items():
            corpus.write_jsonl(file, pairs[:size])
        many, few, alone = self._medians(
            *(call("starts", "dpo", file=file, model=model) for file in files.values()),
            call("starts", "dpo", file=files[30_000], model=model, workers=1),
        )
        if many["loss"] != alone["loss"]:
            raise SystemExit("The first step's loss depends on the number of workers.")
        yield lines.faster("DPO on 30,000 pairs, to the end of the first step", many, "on one core", alone)
        for key, work in (("again", "Started again"), ("changed", "Started again with another learning rate")):
            yield lines.times(work, {"seconds": many[key]}, "50 pairs", {"seconds": few[key]})

    def one_row(self) -> Iterator[Line]:
        corpus.write_jsonl(file := self.scratch / "one.jsonl", self._rows("chat_5k.jsonl")[:1])
        ours, peer = self._medians(
            [sys.executable, "-m", "tuning_data", "prepare", str(file), "--model", SMOL, "data.cache_dir=cache"],
            [sys.executable, "-c", f"import transformers; transformers.AutoTokenizer.from_pretrained({SMOL!r})"],
        )
        yield lines.times("`tuning-data prepare` on one row, whole process", ours, "loading the tokenizer", peer)

    def t5(self) -> Iterator[Line]:
        keys = {"file": self.files / "pt.jsonl", "tokenizer": T5}
        ours, peer = self._medians(call("ours", "prepare", **keys, stage="pt"), call("peers", "tokenize_text", **keys))
        yield lines.prepared("Text with T5's tokenizer", ours, "`datasets.map`", peer)

    def megatron(self) -> Iterator[Line]:
        file = self.files / "pt.jsonl"
        flags = (
            f"--output-prefix o --tokenizer-type HuggingFaceTokenizer --tokenizer-model {GPT2} --append-eod --workers 2"
        )
        command = [sys.executable, "-m", "tuning_data", "megatron", "--input", str(file), *flags.split()]
        for name, timed, own_command in (
            ("gigatoken", "whole process", command),
            ("pool", "once the tokenizer is loaded", call("ours", "megatron", file=file, tokenizer=GPT2)),
        ):
            ours, peer = self._medians(own_command, call("megatron_peers", f"with_{name}", file=file, tokenizer=GPT2))
            if not filecmp.cmp(*(each["folder"] / "o_text_document.bin" for each in (ours, peer)), shallow=False):
                raise SystemExit(f"Our .bin differs from that of {name}.")
            yield lines.faster(f"Text to `.bin`, {timed}", ours, name, peer)
        small, large = (self._memory([*command, "--max-docs", str(limit)]) for limit in (3000, 0))
        yield (
            "Peak memory of that, all documents",
            f"{large:,.0f} MB",
            f"the first 3,000: {small:,.0f} MB",
            f"{large / small:.2f} of it",
        )

    def loading(self) -> Iterator[Line]:
        for work, streaming, peer_file in (
            ("Packed batches", False, "chat_5k.jsonl"),
            ("Streamed packed batches", True, "chat.jsonl"),
        ):
            keys = {"tokenizer": SMOL, "streaming": streaming}
            ours, peer = self._medians(
                call("ours", "load", file=self.files / "chat.jsonl", **keys),
                call("peers", "load", file=self.files / peer_file, **keys),
            )
            yield lines.rate(f"{work} from one worker", "tokens", ours, "TRL", peer)

    def resuming(self) -> Iterator[Line]:
        keys = {"file": self.files / "chat_x10.jsonl", "tokenizer": SMOL}
        early, late, peer = self._medians(
            *(call("resuming", "ours", **keys, steps=steps) for steps in (100, 10_000)),
            call("resuming", "trl", **keys, steps=100),
        )
        for layout, work in (("same", "the same layout"), ("fewer", "no workers"), ("uneven", "3 workers")):
            ours = {"seconds": early[layout]}
            yield lines.faster(f"First step of a stream resumed after 100 steps, on {work}", ours, "TRL", peer)
            yield lines.times("The same after 10,000 steps", {"seconds": late[layout]}, "after 100", ours)

    def scale(self) -> Iterator[Line]:
        commands = [
            call("ours", "prepare", file=self.files / name, tokenizer=SMOL, check=False)
            for name in ("chat.jsonl", "chat_x10.jsonl")
        ]
        once, tenfold = (result["seconds"] for result in self._medians(*commands))
        yield "Ten times the corpus", f"{tenfold:.1f} s", f"once: {once:.1f} s", f"{tenfold / once:.1f} times the time"
        once, tenfold = map(self._memory, commands)
        yield "Peak memory of that", f"{tenfold:,.0f} MB", f"once: {once:,.0f} MB", f"{tenfold / once:.2f} of it"

    def warm_starts(self) -> Iterator[Line]:
        keys = {"file": self.files / "chat.jsonl", "tokenizer": SMOL}
        for work, saved in (("from the cache", False), ("from `tokenized_path`", True)):
            (own,) = self._medians(call("sources", "warm_start", **keys, saved=saved))
            read, size = own["read"], own["size"]
            yield f"Read by a warm start {work}", f"{read:.2f} MB", f"the file: {size:.0f} MB", f"{read / size:.2%}"
        commands = (call("sources", "warm_start_with_images", tokenizer=SMOL, rows=1000, missing=n) for n in (1, 0))
        ours, whole = self._medians(*commands)
        yield lines.times(f"A warm start, 1 of 1,000 images missing (cold: {ours['cold']:.1f} s)", ours, "none", whole)

    def many_sources(self) -> Iterator[Line]:
        keys = {"file": self.files / "chat.jsonl", "tokenizer": SMOL}
        for work, streaming in (("3,000 files of one row", False), ("The same, streamed", True)):
            options = keys | {"rows": 3000, "streaming": streaming}
            many, one = self._medians(*(call("sources", "many_files", **options, files=n) for n in (3000, 1)))
            yield lines.times(work, many, "one file", one)
        for suffix in ("jsonl", "jsonl.gz", "parquet"):
            counts = 10, 100, 500
            results = self._medians(
                *(call("sources", "many_datasets", **keys, datasets=n, suffix=suffix) for n in counts)
            )
            for datasets_count, own in zip(counts[1:], results[1:]):
                work = f"A stream of {datasets_count} datasets of `.{suffix}`"
                yield (
                    work,
                    lines.memory_and_time(own),
                    f"10: {lines.memory_and_time(results[0])}",
                    lines.ratio_of(own, results[0], "added"),
                )

    def limits(self) -> Iterator[Line]:
        for work, command in (
            ("Refusing an endless line in a `.csv.gz`", call("limits", "endless_csv_line", tokenizer=GPT2)),
            ("A `.parquet.gz` of 1 GiB", call("limits", "large_parquet_gz", tokenizer=GPT2)),
            ("Skipping a row of 512 MiB", call("limits", "skipped_huge_row", tokenizer=GPT2)),
            (
                "Skipping 600 MB of bad rows",
                call("sources", "skipped_rows", file=self.files / "chat.jsonl", tokenizer=SMOL, megabytes=600),
            ),
        ):
            yield work, lines.memory_and_time(*self._medians(command)), "", ""

    def hub_streams(self) -> Iterator[Line]:
        for suffix in ("jsonl", "jsonl.gz", "parquet"):
            keys = {"file": self.files / "chat.jsonl", "tokenizer": SMOL, "rows": 30_000, "suffix": suffix}
            (own,) = self._medians(call("sources", "hub_stream", **keys))
            cells = f"{own['downloaded']:.1f} MB in {own['requests']:.0f} requests", f"the file: {own['size']:.1f} MB"
            yield (
                f"Downloaded by a stream of `.{suffix}` from the Hub",
                *cells,
                f"{own['downloaded'] / own['size']:.2f} times",
            )

    def large_inputs(self) -> Iterator[Line]:
        for stage in ("pt", "sft"):
            keys = {"file": self.files / "pt.jsonl", "tokenizer": SMOL, "stage": stage}
            (own,) = self._medians(call("large_inputs", "control_characters", **keys))
            clean = {"seconds": own["clean_seconds"]}
            yield lines.times(f"One control character in a document of 8 MB, {stage}", own, "without", clean)
        (own,) = self._medians(call("large_inputs", "large_bin", tokenizer=SMOL))
        yield (
            "Mappings of a sparse `.bin` of 256 GiB",
            f"{own['mappings']:.0f}",
            "",
            f"{own['address_space']:.2f} times the file",
        )

    def planning(self) -> Iterator[Line]:
        ours, peer = self._medians(call("ours", "plan", rows=10**7), call("peers", "plan", rows=200_000))
        memory = self._memory(call("ours", "plan", rows=10**7)) - self._memory(call("ours", "plan", rows=300))
        work = f"Mix and pack 10 million rows ({ours['seconds']:.1f} s, {memory:,.0f} MB)"
        yield lines.rate(work, "rows", ours, "`pack_dataset` on 200,000", peer)

    def ul2(self) -> Iterator[Line]:
        ours, peer = self._medians(call("ours", "denoise", tokenizer=T5), call("peers", "denoise"))
        if ours["shape"] != peer["shape"]:
            raise SystemExit(f"The batches differ in shape: {ours['shape']} and {peer['shape']}.")
        yield lines.rate("Span corruption at 512, one core", "tokens", ours, "NumPy by row", peer)

    def training(self) -> Iterator[Line]:
        keys = {"file": self.files / "chat_5k.jsonl", "tokenizer": self.files / "llama2"}
        packed, padded = (call("ours", "train", **keys, packing=packing) for packing in (True, False))
        ours, *theirs = self._medians(packed, padded, call("peers", "train", **keys))
        for name, peer in zip(("padded", "TRL's packing"), theirs):
            yield lines.rate("Training a tiny model, packed", "tokens", ours, name, peer)

    def token_budget(self) -> Iterator[Line]:
        file = self.scratch / "chat_256.jsonl"
        file.write_text("".join((self.files / "chat_5k.jsonl").read_text().splitlines(keepends=True)[:256]))
        keys = {"file": file, "tokenizer": self.files / "llama2", "tokens": 8192}
        ours, peer = self._medians(
            call("ours", "train_by_token_budget", **keys), call("peers", "train_by_length", **keys)
        )
        work = "An epoch with `batch_tokens: 8192`, under sdpa"
        yield lines.rate(work, "tokens", ours, "TRL, padded by length", peer)

    def image_packs(self) -> Iterator[Line]:
        rng = random.Random(0)
        texts = [message["content"] for row in self._rows("chat_5k.jsonl") for message in row["messages"]]
        sizes = [(rng.randint(128, 384), rng.randint(128, 384)) for _ in range(192)]
        keys = self._small_work([], texts) | {"file": media.write_chats(self.scratch / "chats", texts, sizes)}
        ours, peer = self._medians(*(call("media", "train", **keys, packing=packing) for packing in (True, False)))
        yield lines.step("An epoch of short chats with images, packed", ours, "padded", peer)

    def image_rows(self) -> Iterator[Line]:
        rng, texts = random.Random(0), [row["messages"][-1]["content"] for row in self._rows("chat_5k.jsonl")]
        works = {
            "whose longer side is 640": [(640, rng.randint(360, 640))[:: rng.choice((1, -1))] for _ in range(10_000)],
            "each of another size": rng.sample(list(product(range(300, 800), repeat=2)), 10_000),
        }
        for name, sizes in works.items():
            keys = {"file": media.write_chats(self.scratch / "photos", texts, sizes), "tokenizer": SMOL}
            ours, peer = self._medians(*(call("media", side, **keys) for side in ("prepare", "process_each")))
            if ours["ids"] != peer["ids"]:
                raise SystemExit("Our ids differ from the processor's.")
            yield lines.faster(f"Preparing 10,000 rows with images {name}", ours, "the processor on each", peer)

    def _packs(self, work: str, rows: list[dict], max_length: int, packs: int) -> Line:
        """Of as many of the first rows as nearly fill these packs."""
        keys = self._small_work(rows, [message["content"] for row in rows for message in row["messages"]])
        tokenizer = AutoTokenizer.from_pretrained(keys["tokenizer"])
        totals = accumulate(len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in rows)
        corpus.write_jsonl(keys["file"], (row for row, total in zip(rows, totals) if total < 0.99 * packs * max_length))
        keys |= {"template": None, "max_length": max_length}
        ours, peer = self._medians(*(call("steps", "replies", **keys, shares=on) for on in (True, False)))
        return lines.same_step(work, ours, "packs under a dense mask", peer)

    def _small_work(self, rows: Iterable[dict], texts: list[str]) -> dict[str, Any]:
        keys = {"file": self.scratch / "rows.jsonl", "tokenizer": self.scratch / "tokenizer"}
        corpus.write_jsonl(keys["file"], rows)
        corpus.train_small_tokenizer(texts, SMOL, keys["tokenizer"])
        return keys

    def _rows(self, name: str) -> list[dict]:
        return [json.loads(line) for line in (self.files / name).read_text().splitlines()]

    def _demo_rows(self, name: str) -> list[dict]:
        assert self.demo_data
        return json.loads((self.demo_data / name).read_text())

    def _medians(self, *commands: list[str]) -> list[dict[str, Any]]:
        """The commands take turns, so that a machine whose speed drifts is fair to all."""
        rounds: list[list[dict[str, Any]]] = []
        for _ in range(self.runs):
            for earlier in rounds[-1] if rounds else []:
                shutil.rmtree(earlier["folder"])
            rounds.append([run(command, self.scratch / str(next(self._numbers))) for command in commands])
        return [_median(results) for results in zip(*rounds)]

    def _memory(self, command: list[str]) -> float:
        return run(command, self.scratch / str(next(self._numbers)), memory=True)["memory"]


def _median(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    numbers = [key for key, value in results[-1].items() if isinstance(value, float)]
    return results[-1] | {key: statistics.median(result[key] for result in results) for key in numbers}


def main() -> None:
    names = [name for name, member in vars(Bench).items() if callable(member) and not name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(names)}")
    parser.add_argument("--corpus", type=Path, default=Path("out/corpus"), help="where the files are, or will be made")
    parser.add_argument("--runs", type=int, default=5, help="each figure is the median of this many")
    parser.add_argument("--llama-factory", metavar="PYTHON", help="the Python of an environment that has LLaMA-Factory")
    parser.add_argument("--demo-data", type=Path, metavar="FOLDER", help="LLaMA-Factory's folder `data`")
    parser.add_argument("--tokenizers", nargs="+", default=[], metavar="MODEL", help="names or folders, to compare")
    arguments = parser.parse_args()
    corpus.build(arguments.corpus)
    for name in (SMOL, GPT2, T5, *arguments.tokenizers):  # the timed processes work offline
        AutoTokenizer.from_pretrained(name)
    print("| Work | tuning-data | Peer | Ratio |\n|---|---|---|---|")
    for name in arguments.names or names:
        if name in NEEDS and not getattr(arguments, NEEDS[name]):
            print(f"| {name}: not run, as it needs --{NEEDS[name].replace('_', '-')} | | | |")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            tokenizers = [str(Path(own).absolute()) if Path(own).exists() else own for own in arguments.tokenizers]
            others = arguments.llama_factory, arguments.demo_data, tokenizers
            bench = Bench(arguments.corpus.absolute(), Path(scratch), arguments.runs, *others)
            for line in getattr(bench, name)():
                print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
