"""One entry of `phases`."""

from typing import Annotated

from pydantic import Field, field_validator

from tuning_data.config.section import Section


class PhaseConfig(Section):
    """A stretch of the run with a mix of its own. `size` is in the unit of `mix_by`, and `weights` go by name."""

    size: Annotated[int, Field(gt=0, lt=2**53)] | None = None
    weights: dict[str, Annotated[float, Field(ge=0, le=1e100)]]

    @field_validator("weights")
    @classmethod
    def _some_dataset(cls, weights: dict[str, float]) -> dict[str, float]:
        if not any(weights.values()):
            raise ValueError("Give at least one dataset a weight above 0, as in `{web: 9, math: 1}`.")
        return weights
