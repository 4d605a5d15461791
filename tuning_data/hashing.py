"""Content digests, for cache keys and manifests."""

import hashlib
from pathlib import Path

import msgspec
import xxhash


def digest(*parts: object) -> str:
    """Digest bytes and JSON values. The order of keys counts, as it does to a chat template."""
    hasher = xxhash.xxh3_128()
    for part in parts:
        data = part if isinstance(part, bytes | memoryview) else msgspec.json.encode(part, enc_hook=repr)
        hasher.update(memoryview(data).nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
