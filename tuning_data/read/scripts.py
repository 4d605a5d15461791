"""Local dataset scripts, which `datasets` no longer runs. They are code, so only `trust_remote_code` runs them."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.errors import ConfigError, DataError, show, suggest
from tuning_data.hashing import digest


def script_at(path: str) -> Path | None:
    """A `.py` file, or a folder's script of the same name."""
    place = Path(path).expanduser()
    script = place if place.suffix == ".py" else place / f"{place.name}.py"
    return script if script.is_file() else None


@dataclass
class ScriptRows:
    """The rows of a script's `GeneratorBasedBuilder`, or of its only generator function."""

    script: Path
    config: DatasetConfig

    def __post_init__(self) -> None:
        if not self.config.trust_remote_code:
            raise ConfigError(
                f"{self.script} is a script, and reading it would run its code. If you trust it, "
                "set `trust_remote_code: true`."
            )

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._rows()
        except SystemExit as stop:
            raise DataError(
                f"{self.script} called sys.exit({show(stop.code)}). Have it return once it has given all its rows."
            ) from stop

    def _rows(self) -> Iterator[Any]:
        from datasets import GeneratorBasedBuilder

        own = self._definitions()
        builders = [each for each in own if inspect.isclass(each) and issubclass(each, GeneratorBasedBuilder)]
        generators = [each for each in own if inspect.isgeneratorfunction(each) and not each.__name__.startswith("_")]
        if not builders and len(generators) != 1:
            raise DataError(
                f"{self.script} must define a `GeneratorBasedBuilder`, or exactly one public generator of rows."
            )
        for item in self._build(builders[-1]) if builders else generators[0]():
            yield item[1] if isinstance(item, tuple) else item

    def _definitions(self) -> list[Any]:
        name = f"tuning_data_script_{digest(str(self.script.absolute()))}"
        specification: Any = importlib.util.spec_from_file_location(name, self.script)
        module = sys.modules[name] = importlib.util.module_from_spec(specification)
        # From the source each time: cached bytecode can outlive a quick edit.
        exec(compile(self.script.read_bytes(), str(self.script), "exec"), vars(module))
        return [value for value in vars(module).values() if getattr(value, "__module__", None) == name]

    def _build(self, kind: Any) -> Iterator[Any]:
        from datasets import DownloadManager

        folder, wanted = str(self.script.absolute().parent), self.config.split or "train"
        builder = kind(
            config_name=self.config.subset,
            dataset_name=self.script.stem,
            base_path=folder,
            data_dir=self.config.data_dir,
        )
        splits = {str(split.name): split for split in builder._split_generators(DownloadManager(base_path=folder))}
        if wanted not in splits:
            raise DataError(f"{self.script} has no split {wanted!r}. Set `split`. {suggest(wanted, splits)}")
        return builder._generate_examples(**splits[wanted].gen_kwargs)
