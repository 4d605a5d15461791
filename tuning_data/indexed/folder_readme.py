"""The README of a `tokenized_path`, for whoever is handed the folder without its recipe."""

import jinja2

from tuning_data.media import MEDIA, MEDIA_COLUMNS
from tuning_data.pipeline import Pipeline
from tuning_data.store.rows import Rows

_MEANINGS = {
    "input_ids": "token ids",
    "labels": "the ids that are trained, not shifted; -100 stands where none is",
    "seq_lengths": "the length of each document in the row",
    **{medium.column: f"the row's {medium.plural}, each as a path or an encoded file" for medium in MEDIA},
    "media_counts": "for each document in turn, how many images, audio clips and videos it has",
    "chosen_ids": "the token ids of the prompt and the better reply",
    "rejected_ids": "the token ids of the prompt and the worse reply",
    "margin": "by how much the better reply should win",
    "denoiser": "which of the recipe's denoisers the row's length suits",
    "prompt": "text or messages, which the trainer tokenizes",
    "chosen": "the better reply",
    "rejected": "the worse reply",
    "completion": "the reply",
    "label": "whether the reply is good",
    "tools": "the tools that the model is shown, as JSON",
    "chat_template_kwargs": "the row's arguments for the chat template",
}


def folder_readme(pipeline: Pipeline, splits: dict[str, Rows]) -> str:
    """Names go in as Python literals within code blocks, where they can be neither code nor markup."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True)
    environment.filters["python"] = repr
    task, tokenizer = pipeline.task, pipeline.tokenizer
    return environment.get_template("folder_readme.md.jinja").render(
        task=task,
        kind=task.trainers[0],
        folder=str(pipeline.config.tokenized_path),
        name=str(tokenizer.name_or_path),
        tokenizer=tokenizer,
        languages={side: code for side in ("src_lang", "tgt_lang") if (code := getattr(tokenizer, side, None))},
        named_tokens=sorted(pipeline.named_tokens, key=tokenizer.convert_tokens_to_ids),
        chat_template=pipeline.chat_template,
        template_kwargs=pipeline.training[0].chat_template_kwargs,
        max_length=max(entry.max_length for entry in pipeline.training),
        splits=splits,
        columns=splits["train"].schema.names,
        has_media=bool(task.taken_media and set(MEDIA_COLUMNS) & set(splits["train"].schema.names)),
        meanings=_MEANINGS,
    )
