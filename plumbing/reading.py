"""Other people's files as records, with errors that say where to look."""

import csv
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
# Our name for a field -> the names that it goes by, best first. Only their letters count.
NAMES = {
    "id": "qid question_id qas_id id example_id uid",
    "question": "question",
    "context": "context",
    "answers": "answers",
    "text": "text answer_text answers.text answer prediction_text",
    "answer_start": "answer_start answers.answer_start",
    **{name: name for name in ("is_impossible", "char_spans", "start", "end", "paraphrase")},
}


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def renamed(record: Any) -> dict:
    """The record, with our names added for the fields that it has."""
    if not isinstance(record, dict):
        return {}
    return record | {ours: record[theirs] for ours, theirs in names_among(tuple(record)).items()}


@cache
def names_among(keys: tuple[str, ...]) -> dict[str, str]:
    spelled = {letters(key): key for key in keys}
    known = [(ours, letters(name)) for ours, names in NAMES.items() for name in names.split()]
    return {ours: spelled[name] for ours, name in reversed(known) if name in spelled}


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


def decode(raw: bytes, path: str | Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, told apart just as json.loads does it."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text (byte {error.start}): save it so") from None


def read_parquet(raw: bytes, path: str | Path) -> list[Any]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f'{path} is Parquet, which needs: pip install ".[parquet]"') from None
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(raw))
        # A column that we never use may hold what Python cannot take.
        leaves = {c.path: re.sub(r"(\.(list|element|item))+$", "", c.path) for c in file.schema}
        columns = [column for column, name in leaves.items() if names_among((name.split(".")[-1],))]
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


def read_csv(text: str) -> list[dict]:
    csv.field_size_limit(MAX_BYTES)
    line = re.split("[\r\n]", text, maxsplit=1)[0]
    form = csv.Sniffer().sniff(line, ",;\t")
    form.doublequote = True  # a header has no quotes to tell that by
    header, *rows = csv.reader(io.StringIO(text, newline=""), form, strict=True)
    if not names_among(tuple(header)).keys() & {"question", "id"}:
        raise csv.Error(f"its first line is {line[:60]!r}")
    if long := [n for n, row in enumerate(rows, 2) if "".join(row[len(header) :])]:
        raise csv.Error(f"row {long[0]} has more cells: is a comma outside quotes?")
    return [dict(zip(header, row, strict=False)) for row in rows if "".join(row).strip()]


def read_values(path: str | Path, expected: str, pairs_hook: Any = None) -> list[Any]:
    """The records in a file, gzipped or not: JSON, JSON lines, CSV or Parquet."""
    try:
        with open_again(path) as file:
            zipped = file.peek(2)[:2] == b"\x1f\x8b"
            raw = read_all(gzip.GzipFile(fileobj=file) if zipped else file, path)
        if raw.startswith(b"PAR1"):
            return read_parquet(raw, path)
        if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f'{path} is a workbook (xlsx, xls) or a zip: save it as "CSV UTF-8"')
        text, decoder = decode(raw, path), json.JSONDecoder(object_pairs_hook=pairs_hook)
        if re.match(r"\s*[^\s{\[]", text):
            return read_csv(text.lstrip("\r\n"))
        values, end, visible = [], 0, re.compile(r"\S")
        while found := visible.search(text, end):
            value, end = decoder.raw_decode(text, found.start())
            values.append(value)
        return values[0] if len(values) == 1 and isinstance(values[0], list) else values
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problem = f"is a damaged gzip file ({error})"
    except csv.Error as error:
        problem = f"is neither JSON nor a CSV file that begins with its header ({error})"
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON at line {error.lineno}, column {error.colno} ({error.msg})"
    except RecursionError:
        problem = "is nested too deeply"
    raise ValueError(f"{path} {problem}; expected {expected}")


def field(record: Any, key: str, where: str, *types: type) -> Any:
    """record[key], or an error that says where in which file to look."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"{where} has no {key!r}")
    if type(value := record[key]) not in types:
        wanted = " or ".join(t.__name__ for t in types)
        raise ValueError(f"{where}: {key!r} should be {wanted}, not {value!r:.40}")
    if isinstance(value, str) and not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{where}: {key!r} holds half of a surrogate pair, which is not text")
    return value


def read_json(path: Path) -> dict:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
