"""The `ul2` section of a recipe: a mixture of denoisers, and what they share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tuning_data.config.section import Section
from tuning_data.errors import show, suggest


class Denoiser(Section):
    """R and X mask `rate` of the text in spans; S masks its end."""

    kind: Literal["r", "x", "s"] = "r"
    weight: Annotated[float, Field(gt=0)] = 1.0
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.15
    spans: Literal["partition", "geometric", "uniform", "normal"] = "partition"
    mean_span: Annotated[float, Field(ge=1, le=4096)] = 3.0
    min_span: Annotated[int, Field(ge=1, le=4096)] = 1
    max_span: Annotated[int, Field(ge=1, le=65536)] | None = None
    favor_long: bool = False
    pivot: Literal["fixed", "uniform", "normal"] = "fixed"
    prefix: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.spans == "uniform" and not (self.max_span and self.min_span <= self.max_span):
            raise ValueError("Uniform spans need a `max_span`, no lower than `min_span`.")
        if self.spans != "uniform" and not self.min_span <= self.mean_span <= (self.max_span or self.mean_span):
            raise ValueError("`mean_span` must lie between `min_span` and `max_span`.")
        if self.spans == "partition" and (self.min_span > 1 or self.max_span or self.favor_long):
            raise ValueError(
                "`min_span`, `max_span` and `favor_long` do not apply to `spans: partition`, the default. Set "
                "`spans` to geometric, uniform or normal."
            )
        if self.pivot != "fixed" and self.kind != "s":
            raise ValueError("Only a denoiser of `kind: s` has a `pivot`.")
        return self


_LONG = {"kind": "x", "spans": "normal", "min_span": 32, "mean_span": 64, "max_span": 128}
PRESETS: dict[str, list[dict[str, Any]]] = {
    "ul2": [
        *({"kind": "r", "mean_span": span} for span in (3, 8)),
        *({"kind": "x", "mean_span": span, "rate": rate} for span, rate in ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5))),
        {"kind": "s", "rate": 0.25},
    ],
    "nemo": [
        {"kind": "r", "weight": 3, "spans": "geometric", "mean_span": 3, "max_span": 10},
        _LONG,
        {"kind": "x", "rate": 0.5, "spans": "normal", "min_span": 2, "mean_span": 3, "max_span": 10},
        _LONG | {"rate": 0.5},
        {"kind": "s", "weight": 3, "rate": 0.25, "pivot": "normal"},
    ],
    "t5": [{"kind": "r", "prefix": ""}],
}


class UL2Config(Section):
    """A mixture of denoisers, and the options that they share."""

    denoisers: Annotated[list[Denoiser], Field(min_length=1, max_length=100, validate_default=True)] = "ul2"  # type: ignore[assignment]
    mode_prefix: Literal["text", "token", "none"] = "text"
    sentinel: Annotated[str, Field(pattern=r"\{\}")] = "<extra_id_{}>"
    max_target_length: PositiveInt | None = None
    whole_words: bool = False
    permute_spans: bool = False
    never_mask: str | None = None
    short_share: Annotated[float, Field(ge=0, le=1)] = 0.0

    @field_validator("denoisers", mode="before", json_schema_input_type=Literal["ul2", "nemo", "t5"] | list[Denoiser])
    @classmethod
    def _preset(cls, denoisers: Any) -> Any:
        if isinstance(denoisers, str) and denoisers.lower() not in PRESETS:
            raise ValueError(f"Unknown preset {show(denoisers)}. {suggest(denoisers, PRESETS)}")
        return PRESETS[denoisers.lower()] if isinstance(denoisers, str) else denoisers
