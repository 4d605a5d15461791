"""A model's processor, as the rest of the package uses it. No code here knows one family of models."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import msgspec
import numpy as np

from tuning_data.errors import ConfigError
from tuning_data.hashing import digest
from tuning_data.media import MEDIA, Medium

# One text's media, decoded. It has no key for a medium that it lacks.
Loaded = Mapping[Medium, list[Any]]

TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"  # outputs that say which medium each token is of
OF_TEXT = "input_ids", "attention_mask", *TOKEN_TYPES  # all other outputs are the media's *features*
_WORD = "Zq"  # that no template writes


class MediaProcessor:
    """Wraps a processor of Transformers, or None, which takes no media."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.name = processor, type(processor).__name__
        self._outputs: dict[Medium, set[str | int]] = {}
        tokens = {medium: getattr(processor, f"{medium.kind}_token", None) for medium in MEDIA}
        # For each medium that it takes, what a chat template writes in its place.
        self.placeholders = {each: str(token) for each, token in tokens.items() if token and each.part_of(processor)}

    def __call__(self, texts: list[str], loaded: Sequence[Loaded], *, quick: bool = False, **options: Any) -> Any:
        """With `quick`, only the text of the output is right."""
        for medium in self.placeholders:
            if any(medium in own for own in loaded):
                options |= medium.arguments([own.get(medium, []) for own in loaded], self.processor)
                options |= medium.quick_arguments() if quick else {}
        return self.processor(text=texts, add_special_tokens=False, return_tensors="pt", **options)

    def tensors(self, loaded: Sequence[Loaded]) -> Any:
        """For texts that hold nothing but their media, each as the template writes it."""
        texts = ["".join(self._as_written[medium] * len(items) for medium, items in own.items()) for own in loaded]
        return self(texts, loaded, text_kwargs={"padding": True})

    def load(self, references: Mapping[str, Any], media_dir: str | None = None) -> Loaded:
        """`references` has the media's columns. Raises `BadRow`."""
        return {
            medium: [medium.load(each, self.processor, media_dir) for each in references[medium.column]]
            for medium in MEDIA
            if references.get(medium.column)
        }

    def noise(self, medium: Medium, scale: int = 1) -> tuple[Loaded, np.ndarray]:
        """A small image, sound or video that is the same each time, and its tokens."""
        loaded = {medium: [medium.noise(np.random.default_rng(scale), scale, self.processor)]}
        return loaded, self.tensors([loaded])["input_ids"][0].numpy()

    def have_one_tower(self, first: Medium, second: Medium) -> bool:
        """Whether they have features of one name, or the same token, as where a video is taken for some images."""
        return first == second or not self._outputs_of(first).isdisjoint(self._outputs_of(second))

    def refuse_clashing(self, media: Iterable[Medium]) -> None:
        for first, second in combinations(dict.fromkeys(media), 2):
            if self.have_one_tower(first, second):
                raise ConfigError(
                    f"{self.name} gives {first.plural} and {second.plural} the same names or tokens, so one batch "
                    "cannot hold both. Train them in separate runs."
                )

    def _outputs_of(self, medium: Medium) -> set[str | int]:
        """The names of its features, and the ids of the tokens that they fill."""
        if medium not in self._outputs:
            loaded, ids = self.noise(medium)
            self._outputs[medium] = (self.tensors([loaded]).keys() - OF_TEXT) | set(self.token_ids).intersection(
                ids.tolist()
            )
        return self._outputs[medium]

    def parts_for(self, template: Any) -> dict[str, list[dict[str, Any]]]:
        """By kind, the forms of a content part that the template may know. Some know it by the key of its file."""
        parts = {
            medium.kind: [{"type": medium.kind}, {"type": medium.kind, medium.kind: medium.kind}]
            for medium in self.placeholders
        }
        for medium, placeholder in self.placeholders.items() if template == self.processor.chat_template else ():
            # A processor may put another template in the place of its own, which does not know this medium.
            as_text = {"type": "text", "text": placeholder}
            if self._rendered(parts[medium.kind][0]) == self._rendered(as_text) != "":
                parts[medium.kind].append(as_text)
        return parts

    @cached_property
    def _as_written(self) -> dict[Medium, str]:
        """Each placeholder with the template's tokens around it, by which some models find it."""
        plain, written = self._rendered(), {}
        for medium, placeholder in self.placeholders.items():
            text = self._rendered({"type": medium.kind, medium.kind: medium.kind}).partition(_WORD)[0]
            own = text[len(os.path.commonprefix([text, plain])) :]  # noqa: RUF071 - these are not paths
            written[medium] = own if own.count(placeholder) == 1 else placeholder
        return written

    def _rendered(self, *parts: dict[str, Any]) -> str:
        try:
            return self.processor.apply_chat_template(
                [{"role": "user", "content": [*parts, {"type": "text", "text": _WORD}]}]
            )
        except Exception:  # a template can raise anything
            return ""

    def count_tokens(self, sizes: list[tuple[int, int]]) -> list[int]:
        """Of images of these widths and heights, by a private method that vLLM relies on. Empty if it cannot tell."""
        try:
            counts = self.processor._get_num_multimodal_tokens(image_sizes=[size[::-1] for size in sizes])
            return list(map(int, counts["num_image_tokens"]))
        except Exception:  # many lack it, and it may refuse a size in any way
            return []

    @cached_property
    def token_ids(self) -> list[int]:
        """Of the tokens whose place the model fills with features."""
        ids = (each for medium in self.placeholders for each in self._ids_of(medium))
        return [each for each in ids if each not in (None, self.processor.tokenizer.unk_token_id)]

    def _ids_of(self, medium: Medium) -> list[Any]:
        return getattr(self.processor, f"{medium.kind}_token_ids", None) or []

    @property
    def may_need_position_axes(self) -> bool:
        """Its outputs are those from which some models compute a position in time, height and width."""
        return any(name.endswith(("_grid_thw", "mm_token_type_ids")) for name in self.processor.model_input_names)


def processor_digest(processor: Any) -> str:
    """Of the settings that decide how many tokens media take."""
    if processor is None:
        return ""
    settings = {key: value for key, value in processor.to_dict().items() if key not in ("chat_template", "tokenizer")}
    plain = msgspec.to_builtins(settings, enc_hook=repr, str_keys=True)
    return digest(type(processor).__name__, msgspec.json.encode(plain, order="sorted"))
