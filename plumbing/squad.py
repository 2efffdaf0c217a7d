"""Download SQuAD 1.1, once."""

import hashlib
import os
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from plumbing.reading import digest
from plumbing.writing import atomic

URL = "https://rajpurkar.github.io/SQuAD-explorer/dataset/"
SHA256 = {
    "train": "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
    "dev": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
}


def download(part: str) -> Path:
    """SQuAD 1.1's "train" or "dev" file, fetched once into the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pghc"
    path = cache / f"{part}-v1.1.json"
    if path.is_file() and digest(path) == SHA256[part]:
        return path
    cache.mkdir(parents=True, exist_ok=True)
    content = bytearray()  # 30 MB at most
    try:
        with urlopen(URL + path.name, timeout=5) as reply:
            with tqdm(desc=path.name, total=reply.length, unit="B", unit_scale=True) as bar:
                while chunk := reply.read(2**16):
                    content += chunk
                    bar.update(len(chunk))
        if hashlib.sha256(content).hexdigest() != SHA256[part]:
            raise OSError("the checksum is wrong")
    except (OSError, HTTPException) as error:
        advice = f"fetch {URL}{path.name} and pass it with --{part}"
        raise OSError(f"could not download SQuAD ({error}): {advice}") from None
    with atomic(path) as partial:
        partial.write_bytes(content)
    return path
