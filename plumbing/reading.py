"""JSON from other people's files, with errors that say where to look."""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from functools import cache
from pathlib import Path
from typing import Any

MAX_BYTES = 2**30  # after decompression; SQuAD's training file is 30 MB
# What is read of a Parquet file. A column that we never use may hold what Python cannot take.
COLUMNS = "id|qid|context|question|paraphrase|answers|text|answer_start|is_impossible|char_spans"


def check_size(size: int, path: str | Path) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes, uncompressed")


def read_all(stream: Any, path: str | Path) -> bytes:
    """In pieces, since asking for MAX_BYTES at once would reserve that much memory."""
    raw = bytearray()
    while piece := stream.read(2**24):
        raw += piece
        check_size(len(raw), path)
    return bytes(raw)


@cache
def read_pipe(path: str, inode: int) -> bytes:
    with open(path, "rb") as pipe:
        return read_all(pipe, path)


def open_again(path: str | Path) -> io.BufferedReader:
    """A pipe gives its bytes only once, so they are kept for whoever asks next."""
    if Path(path).is_file():
        return open(path, "rb")
    return io.BufferedReader(io.BytesIO(read_pipe(str(path), os.stat(path).st_ino)))


def digest(path: str | Path) -> str:
    with open_again(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode(raw: bytes) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, told apart just as json.loads does it."""
    return raw.decode(json.detect_encoding(raw))


def read_parquet(raw: bytes, path: str | Path) -> list[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f'{path} is Parquet, which needs: pip install ".[parquet]"') from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw))
        used = rf"(^|\.)({COLUMNS})(\.(list|element|item))*$"
        columns = [column.path for column in file.schema if re.search(used, column.path)]
        # A value that is stored once can fill every row, so rows are unpacked a few at a time.
        stored = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        check_size(stored, path)
        parts, size = [], 0
        for part in file.iter_batches(min(MAX_BYTES // (4 * stored + 1) + 1, 1024), None, columns):
            parts.append(part)
            check_size(size := size + part.nbytes, path)
        return [row for part in parts for row in part.to_pylist()]
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged Parquet file ({error})") from None


def read_values(path: str | Path, expected: str, pairs_hook: Any = None) -> list[Any]:
    """The values in a file, gzipped or not: a JSON document, JSON lines, or Parquet's rows."""
    try:
        with open_again(path) as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            raw = read_all(gzip.GzipFile(fileobj=file) if zipped else file, path)
        if raw.startswith(b"PAR1"):
            return read_parquet(raw, path)
        text, decoder = decode(raw), json.JSONDecoder(object_pairs_hook=pairs_hook)
        values, end, visible = [], 0, re.compile(r"\S")
        while found := visible.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            values.append(value)
        return values
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problem = f"is a damaged gzip file ({error})"
    except UnicodeDecodeError as error:
        problem = f"is not UTF-8 or UTF-16 text (byte {error.start})"
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except RecursionError:
        problem = "is nested too deeply"
    raise ValueError(f"{path} {problem}; expected {expected}")


def field(record: Any, key: str, where: str, *types: type) -> Any:
    """record[key], or an error that says where in which file to look."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{where} has no {key!r}")
    value = record[key]
    if type(value) not in types:
        wanted = " or ".join(t.__name__ for t in types)
        raise ValueError(f"{where}: {key!r} should be {wanted}, not {value!r:.40}")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            problem = "holds half of a surrogate pair, which is not text"
            raise ValueError(f"{where}: {key!r} {problem}") from None
    return value


def read_json(path: Path) -> dict:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
