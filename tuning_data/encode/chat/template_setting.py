"""What a recipe's `chat_template` stands for: Jinja, a file, another model's template, or ChatML."""

import re
from functools import lru_cache
from pathlib import Path

import jinja2

from tuning_data.config.dataset import CHATML
from tuning_data.encode.chat.renderer import without_generation_tags
from tuning_data.errors import ConfigError, show

CHATML_TOKENS = "<|im_start|>", "<|im_end|>"

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_FILE_SUFFIXES = ".jinja", ".jinja2", ".j2", ".txt", ".json"


def template_text(setting: str) -> str:
    return _if_valid(setting if "{{" in setting or "{%" in setting else _named_template(setting))


@lru_cache(16)  # a recipe is settled several times, and a long template takes a while to parse
def _if_valid(text: str) -> str:
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(without_generation_tags(text))
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"`chat_template`, line {error.lineno}: {error.message}") from None
    return text


def _named_template(name: str) -> str:
    try:
        path = Path(name).expanduser()
        if not path.is_file():
            if name == CHATML:
                path = Path(__file__).with_name("chatml.jinja")
            elif path.is_dir():
                return _borrowed(str(path))
            elif _HUB_NAME.fullmatch(name) and path.suffix.lower() not in _FILE_SUFFIXES:
                return _borrowed(name)
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = str(error).strip().split("\n")[0].rstrip(".")
        raise ConfigError(
            f"`chat_template` is neither Jinja nor a readable UTF-8 file, nor a model that has a template: {cause}. "
            f"Check {show(name)}, or set it to `{CHATML}`."
        ) from None


def _borrowed(model: str) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, mistral_format=False)
    if not tokenizer.chat_template:
        raise ValueError("its tokenizer has none")
    return tokenizer.get_chat_template()
