"""URLs of files on the Hub, such as `hf://datasets/team/set@main/train.jsonl`."""

import re
from typing import Any


def at_its_commit(url: str, token: str | None) -> str | None:
    """The URL of what is there now, which never changes. None for a file outside the Hub's repositories."""
    if not url.startswith("hf://") or url.startswith("hf://buckets/"):
        return None
    from huggingface_hub import HfApi, HfFileSystem

    place: Any = HfFileSystem(token=token).resolve_path(url)
    if re.fullmatch("[0-9a-f]{40}", place.revision):
        return url
    commit = HfApi(token=token).repo_info(place.repo_id, revision=place.revision, repo_type=place.repo_type).sha
    folder = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"hf://{folder}{place.repo_id}@{commit}/{place.path_in_repo}"
