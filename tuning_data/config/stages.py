"""The one table of the kinds of training, and of the options that each supports.

A recipe names a *stage*. The stage and the kind of model pick a *task*: a line of this table, and the file of the same
name in `tasks/`. Every stage has a task for decoder-only models.
"""

from dataclasses import dataclass

from tuning_data.errors import ConfigError


@dataclass(frozen=True)
class Support:
    """What a task supports.

    `uses` lists its options among those that only some tasks have. Of the others, those in `REFUSED` are errors unless
    the task `ignores` them, and the rest get a warning.
    """

    stage: str
    uses: tuple[str, ...]
    encoder_decoder: bool = False
    reads_conversations: bool = True
    packs_by_default: bool = False
    ignores: tuple[str, ...] = ()
    media: tuple[str, ...] = ()  # the columns of those that its trainers take


_CHATS = "overflow", "chat_template_kwargs", "default_system", "reasoning", "control_tokens", "roles"
_MARKERS = "response_template", "instruction_template"
_PACKS = "packing", "pack_documents"
_WINDOWS = "overlap", "bos_every_row", "isolate_documents"
_SHARING = "share_prefixes"
_ALL_MEDIA = "images", "audios", "videos"
# Values that only a task which chooses the trained tokens of a conversation can honour.
TRAINED_PARTS = {"overflow": "split", "reasoning": "context"}

TASKS = {
    "pt": Support(
        "pt", (*_PACKS, *_WINDOWS, "batch_tokens", _SHARING), reads_conversations=False, packs_by_default=True
    ),
    "sft": Support("sft", (*_CHATS, *_MARKERS, "train_on", "packing", "batch_tokens", _SHARING), media=_ALL_MEDIA),
    "seq2seq": Support("sft", (*_CHATS, "train_on"), encoder_decoder=True, ignores=("packing", *_MARKERS)),
    "rm": Support("rm", (*_CHATS, _SHARING)),
    "dpo": Support("dpo", (*_CHATS, _SHARING), media=("images",)),
    "kto": Support("kto", (*_CHATS, _SHARING), media=("images",)),
    "prompt": Support("prompt", (*_CHATS, _SHARING), media=("images",)),
    "ul2": Support("ul2", (*_PACKS, "ul2"), encoder_decoder=True, reads_conversations=False, packs_by_default=True),
    "ul2_decoder": Support("ul2", (*_PACKS, "ul2"), reads_conversations=False, packs_by_default=True),
}
REFUSED = "packing", "batch_tokens", _SHARING, "ul2", *_WINDOWS, *_MARKERS
STAGES = tuple(dict.fromkeys(support.stage for support in TASKS.values()))
OF_SOME_TASKS = tuple(dict.fromkeys(key for support in TASKS.values() for key in support.uses))

_ALIASES = dict.fromkeys(("ppo", "grpo", "rloo"), "prompt")
SPELLINGS = (*STAGES, *_ALIASES)


def stage_spelt(spelling: object) -> object:
    return _ALIASES.get(spelling, spelling) if isinstance(spelling, str) else spelling


def tasks_of(stage: str) -> dict[bool, str]:
    """The names of a stage's tasks, by whether they are for encoder-decoder models."""
    return {support.encoder_decoder: name for name, support in TASKS.items() if support.stage == stage}


def task_for(stage: str, *, encoder_decoder: bool) -> str:
    if name := tasks_of(stage).get(encoder_decoder):
        return name
    others = " or ".join(support.stage for support in TASKS.values() if support.encoder_decoder)
    raise ConfigError(f"Stage {stage} does not support encoder-decoder models. Use {others}.")


def support_of(stage: str) -> Support:
    """Before the kind of model is known: of the stage's first task."""
    return next(support for support in TASKS.values() if support.stage == stage)


def where_supported(key: str, refusing: Support) -> str:
    """A sentence to follow a refusal. It is empty where the stage is right, and only the kind of model is not."""
    *others, last = stages = dict.fromkeys(support.stage for support in TASKS.values() if key in support.uses)
    if refusing.stage in stages:
        return ""
    return f" It is for the stages {', '.join(others)} and {last} only." if others else f" It is for stage {last} only."
