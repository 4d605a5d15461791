"""An axolotl dataset's `type`, as a format, columns and handlers."""

import string
from typing import Any

from tuning_data.compat.draft import Draft, column, literal, optional, rendered
from tuning_data.compat.keys import Keys

# Stanford Alpaca's prompt, which a model trained on it needs to the letter.
_PREAMBLE = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
_PREAMBLES = _PREAMBLE.format(", paired with an input that provides further context"), _PREAMBLE.format("")
# For the types `alpaca:STYLE`: what surrounds the preamble, then a turn with an input, and one without.
_STYLES = {
    "instruct": (
        "{}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": ("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": (
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": (
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
# For the types `chatml.NAME` and `llama3.NAME`: the columns that may hold the prompt.
_PROMPTS = {
    "dpo": {
        "default": ("prompt", "input", "question", "instruction"),
        "intel": ("question",),
        "icr": ("input",),
        "prompt_pairs": ("prompt",),
        "ultra": ("prompt",),
        "argilla": ("instruction",),
        "argilla_chat": (),
    },
    "kto": {
        "intel": ("question",),
        "prompt_pairs": ("prompt",),
        "ultra": ("prompt",),
        "argilla": ("instruction",),
        "argilla_chat": (),
    },
}
_UNREAD = dict.fromkeys(("system", "tools", "history"))


def layout(theirs: Keys, draft: Draft) -> dict[str, Any]:
    kind, stage = theirs.take("type", (str, dict), ""), draft.data["stage"]
    if isinstance(kind, dict):
        fields = Keys(kind, f"{theirs.place}, type")
        entry = _formatted_preference(fields, stage) if stage in _PROMPTS else _formatted_instruction(fields, draft)
        fields.finish()
        return entry
    family, _, variant = kind.partition(".")
    if kind in ("", "passthrough", "passthrough.default"):
        return {}
    if kind == "bradley_terry.chat_template":
        return {"format": "alpaca", "columns": {"instruction": "input"}}
    if family in ("chatml", "llama3") and variant in _PROMPTS.get(stage, ()):
        template = draft.template_named(family, f"the layout of `type: {kind}`")
        entry = _templated_preference(_PROMPTS[stage][variant], variant, stage)
        return entry | {"chat_template": None if draft.data["chat_template"] else template}
    if kind == "chat_template.argilla" and stage == "dpo":  # ORPO's: both sides are whole conversations
        return {"columns": {"prompt": None}}
    if kind in ("chat_template", "chat_template.default", "sharegpt"):
        return _conversation(theirs, kind)
    name, _, style = kind.partition(":")
    if name in ("alpaca", "jeopardy") and (style or "instruct") in _STYLES:
        return _alpaca(name, style or "instruct", draft)
    if kind == "completion":
        return {"format": "text", "columns": {"text": theirs.take("field", str, "text")}}
    if kind != "input_output":
        theirs.refuse(f"type: {kind}", "Describe the layout as a user-defined `type`, or write a handler.")
    return {"format": "segments"}


def _conversation(theirs: Keys, kind: str) -> dict[str, Any]:
    properties = theirs.section("message_property_mappings")
    columns = {
        "messages": theirs.take("field_messages", str) or theirs.take("field", str),
        "role": properties.take("role", str) or theirs.take("message_field_role", str),
        "content": properties.take("content", str) or theirs.take("message_field_content", str),
        "train": theirs.take("message_field_training", str),
        "reasoning_content": theirs.take("field_thinking", str),
        **{name: theirs.take(f"field_{name}", str) for name in ("tools", "system", "chosen", "rejected")},
    }
    properties.finish()
    entry: dict[str, Any] = {
        "format": "messages",
        "columns": {ours: name for ours, name in columns.items() if name and name != ours},
    }
    roles = theirs.section("roles")
    entry["roles"] = {str(name): role for role in roles.rest() for name in roles.take(role, list) if name != role}
    spellings = {"gpt": "assistant", "human": "user"} | entry["roles"]
    trained = {spellings.get(str(role), str(role)) for role in theirs.take("roles_to_train", list, ["assistant"])}
    if {"user", "assistant", "system"} <= trained:
        entry["train_on"] = "all"
    elif trained != {"assistant"}:
        theirs.refuse("roles_to_train", "Train the assistant or every role, or flag messages with `train`.")
    if theirs.take("drop_system_message", bool):
        names = ["system", *(name for name, role in entry["roles"].items() if role == "system")]
        handler = {"name": "drop_system_message", "column": columns["messages"], "role_key": columns["role"]}
        entry["handlers"] = [{key: value for key, value in handler.items() if value} | {"roles": names}]
        entry["columns"]["system"] = None
    theirs.only(train_on_eos="turn", train_on_eot="turn", message_field_training_detail=None)
    # The template shows where it wants reasoning.
    theirs.drop("split_thinking", "template_thinking_key", "conversation")
    return entry


def _alpaca(kind: str, style: str, draft: Draft) -> dict[str, Any]:
    frame, *turns = _STYLES[style]
    with_input, without = (frame.format(preamble) + turn for preamble, turn in zip(_PREAMBLES, turns))
    if kind == "alpaca":
        return _instruction(with_input, without, {name: name for name in ("instruction", "input", "output")}, draft)
    entry = _instruction(
        with_input, without, {"instruction": "question", "input": "category", "output": "reply"}, draft
    )
    entry["handlers"].append(rendered("reply", f"what is {{{{ {column('answer')} }}}}"))
    return entry


def _formatted_instruction(fields: Keys, draft: Draft) -> dict[str, Any]:
    names = {name: fields.take(f"field_{name}", str, name) for name in ("instruction", "input", "output", "system")}
    default, wrapping = fields.take("system_prompt", str, ""), fields.take("system_format", str, "{system}")
    system = f"{{% set default %}}{literal(default)}{{% endset %}}"
    system += f"{{% set system = {optional(names['system'])} or default %}}"
    system += f"{{% if system %}}{_jinja(wrapping, {'system': 'system'}, fields)}{{% endif %}}"
    formats = (
        fields.take("format", str, "{instruction} {input} "),
        fields.take("no_input_format", str, "{instruction} "),
    )
    return _instruction(*formats, names, draft, system, fields)


def _instruction(
    with_input: str, without: str, names: dict[str, str], draft: Draft, system: str = "", fields: Keys | None = None
) -> dict[str, Any]:
    values = {"instruction": column(names["instruction"]), "input": f"{optional(names['input'])} or ''"}
    first, second = (_jinja(text, values, fields) for text in (with_input, without))
    prompt = f"{system}{{% if {optional(names['input'])} %}}{first}{{% else %}}{second}{{% endif %}}"
    draft.notes.append("A prompt and its reply are tokenized as one text, as the model will meet them.")
    columns = {"prompt": "formatted_prompt", "completion": names["output"], **_UNREAD}
    return {"format": "prompt_completion", "handlers": [rendered("formatted_prompt", prompt)], "columns": columns}


def _formatted_preference(fields: Keys, stage: str) -> dict[str, Any]:
    sides = ("prompt", "chosen", "rejected") if stage == "dpo" else ("prompt", "completion")
    values = {name: column(fields.take(f"field_{name}", str, name)) for name in sides}
    values["system"] = f"{optional(fields.take('field_system', str, 'system'))} or ''"
    handlers = [
        rendered(f"formatted_{side}", _jinja(fields.take(f"{side}_format", str, f"{{{side}}}"), values, fields))
        for side in sides
    ]
    label = {"label": fields.take("field_label", str, "label")} if stage == "kto" else {}
    return {"handlers": handlers, "columns": {side: f"formatted_{side}" for side in sides} | label | _UNREAD}


def _templated_preference(prompts: tuple[str, ...], variant: str, stage: str) -> dict[str, Any]:
    if not prompts:  # the replies hold the prompt
        return {"columns": {"messages": "completion"} if stage == "kto" else {}}
    sources = {"instruction": prompts}
    if stage == "dpo" and variant in ("default", "argilla"):
        sources |= {side: (side, f"{side}_response") for side in ("chosen", "rejected")}
    choices = {ours: names for ours, names in sources.items() if len(names) > 1}
    handlers = [
        rendered(ours, "{{ ", *(f"{optional(name)} or " for name in names[:-1]), column(names[-1]), " }}")
        for ours, names in choices.items()
    ]
    columns = {"input": None, **({} if "instruction" in choices else {"instruction": prompts[0]})}
    return {"format": "alpaca", "handlers": handlers, "columns": columns}


def _jinja(text: str, values: dict[str, str], fields: Keys | None) -> str:
    """From a Python format string, which is never itself formatted: it could reach attributes."""
    try:
        pieces = list(string.Formatter().parse(text))
        if any(spec or conversion for _, _, spec, conversion in pieces):
            raise ValueError("it has a format specification")
        return "".join(
            literal(words) + ("" if name is None else f"{{{{ {values[name]} }}}}") for words, name, _, _ in pieces
        )
    except (KeyError, ValueError) as error:
        assert fields is not None
        fields.refuse(text, f"A format may name only {', '.join(values)} ({error}).")
