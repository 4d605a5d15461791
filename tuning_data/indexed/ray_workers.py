"""Encoding on a Ray cluster. Shards go to the workers and tokens come back, so no disk need be shared."""

import os
import site
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tuning_data.errors import ConfigError, DataError


class RayWorkers:
    """Actors that each hold the job. Ray restarts one that dies, and gives it its item of work again."""

    def __init__(self, job: Callable[[Any], Any]) -> None:
        try:
            import ray
        except ImportError:
            raise ConfigError("`executor: ray` needs Ray. Install this package with the extra `ray`.") from None
        self._ray, self._cleanup = ray, ExitStack()
        home = None if ray.is_initialized() else self._connect()
        self.count = max(int(ray.cluster_resources().get("CPU", 1)), 1)
        actor = ray.remote(num_cpus=1, max_restarts=3, max_task_retries=3)(_Actor)
        self._job = ray.put(job)  # held, since a restarted actor fetches it again
        self._actors = deque(actor.remote(self._job, home) for _ in range(self.count))

    def submit(self, item: Any) -> Future[Any]:
        self._actors.rotate()
        outcome: Future[Any] = Future()

        def settle(remote: Future[Any]) -> None:
            if error := remote.exception():
                outcome.set_exception(DataError(f"A Ray worker failed: {error} Run again: finished shards are kept."))
            else:
                outcome.set_result(remote.result())

        self._actors[0].run.remote(item).future().add_done_callback(settle)
        return outcome

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
        self._cleanup.close()

    def _connect(self) -> str | None:
        """Join a running cluster, or start a local one. For the latter, returns the home that workers should have."""
        from accelerate.utils import patch_environment

        ray, home = self._ray, None
        try:
            ray.init("auto", log_to_driver=False)
        except ConnectionError as error:
            if os.environ.get("RAY_ADDRESS"):
                raise ConfigError(f"Cannot reach the Ray cluster that RAY_ADDRESS names: {error}") from None
            home = str(Path.home())
            variables = {"HOME": _stand_in_home().name, "PYTHONUSERBASE": site.getuserbase()}
            with patch_environment(**variables, RAY_USAGE_STATS_ENABLED="0"):
                ray.init("local", include_dashboard=False, log_to_driver=False)
        self._cleanup.callback(ray.shutdown)
        return home


@cache
def _stand_in_home() -> TemporaryDirectory[str]:
    """Even with usage statistics off, Ray queries cloud metadata services unless its home holds this file.

    It lasts as long as the process, since a second cluster needs the access token that the first one left in it.
    """
    home = TemporaryDirectory()
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    return home


class _Actor:
    def __init__(self, job: Callable[[Any], Any], home: str | None) -> None:
        os.environ.update({"HOME": home} if home else {})
        self._job = job

    def run(self, item: Any) -> Any:
        return self._job(item)
