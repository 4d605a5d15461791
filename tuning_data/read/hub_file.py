"""The bytes of a file in a repository on the Hub, such as `hf://datasets/team/set@main/train.jsonl`."""

import re
from typing import Any

from tuning_data.read.remote_file import RemoteFile


def is_in_a_repository(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


class HubFile(RemoteFile):
    """Holds to a commit, which never changes, so no range need be checked."""

    def _find_size(self) -> int:
        from huggingface_hub import HfApi, HfFileSystem, hf_hub_url

        token = self._options.get("token")
        hub = HfFileSystem(token=token)
        place: Any = hub.resolve_path(self._url)
        commit, kind = place.revision, place.repo_type
        if not re.fullmatch("[0-9a-f]{40}", commit):
            commit = HfApi(token=token).repo_info(place.repo_id, revision=commit, repo_type=kind).sha
        self._web_url = hf_hub_url(place.repo_id, place.path_in_repo, repo_type=kind, revision=commit)
        return hub.size(f"{'' if kind == 'model' else f'{kind}s/'}{place.repo_id}@{commit}/{place.path_in_repo}")

    def _download(self, start: int, stop: int) -> bytes:
        """Unlike the Hub's file system, this keeps what arrived before a connection dropped."""
        from huggingface_hub import constants, utils

        headers = utils.build_hf_headers(token=self._options.get("token"))
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # It is left only the Hub's rate limits to wait for, which have headers of their own.
        options: dict[str, Any] = {"retry_on_exceptions": (), "retry_on_status_codes": 429}
        timeout, content = constants.HF_HUB_DOWNLOAD_TIMEOUT, bytearray()
        with utils.http_stream_backoff("GET", self._web_url, headers=headers, timeout=timeout, **options) as response:
            utils.hf_raise_for_status(response)
            position = start if response.status_code == 206 else 0  # a mirror may ignore ranges
            try:
                for piece in response.iter_bytes():
                    content += piece[max(start - position, 0) : stop - position]
                    if (position := position + len(piece)) > stop:
                        break
            except Exception:
                if not content:
                    raise
        return bytes(content)
