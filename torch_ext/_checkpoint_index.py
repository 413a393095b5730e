"""A checkpoint's index: each tensor's dtype and shape, and where its chunks are.

A checksum shows only that an index is as it was written, so all that it says is checked too.
"""

import codecs
import itertools
import json
import math
import re
import secrets
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

VERSION = 1
INDEX = "index.json"
DATA_FOLDER = "data-[0-9a-f]{32}"
DATA_FILE = r"[0-9]{1,9}\.bin"
# Each block has a checksum, so a rank reads little more of a chunk than it needs.
BLOCK_BYTES = 16 << 20

# By name, each tensor's "dtype", "shape" and "chunks".
Tensors = dict[str, Any]

_DTYPES = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype) and not name.startswith(("qint", "quint"))
}
_MAX_DIMENSIONS = 64


def digest(tensors: Tensors) -> int:
    return zlib.crc32(json.dumps(tensors).encode())


def dump(tensors: Tensors) -> bytes:
    return json.dumps({"version": VERSION, "crc32": digest(tensors), "tensors": tensors}).encode()


def starts_as_an_index(head: bytes) -> bool:
    """Whether a file with these first bytes is an index, even a truncated or damaged one."""
    signature = b'{"version":%d,"crc32":' % VERSION
    head = b"".join(head.removeprefix(codecs.BOM_UTF8).split())
    return signature.startswith(head[: len(signature)])


def parse(text: bytes, root: Path) -> Tensors:
    """The tensors of the index in `root`. Together they are no larger than the data files."""
    try:
        index = json.loads(text)
        version, tensors = index["version"], index["tensors"]
        is_intact = index["crc32"] == digest(tensors)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{root / INDEX} is truncated, damaged or no checkpoint's index ({error!r})"
        ) from error
    if version != VERSION:
        raise ValueError(f"expected format version {VERSION}, but {root} has {version}")
    if not is_intact:
        raise ValueError(f"{root / INDEX} is damaged: its checksum is wrong")
    try:
        check_tensors(tensors)
    except ValueError as error:
        raise ValueError(f"{root / INDEX} is damaged: {error}") from None
    check_files(tensors, root)
    return tensors


def layout(entry: dict[str, Any]) -> Tensor:
    """A meta tensor of the saved shape and dtype."""
    return torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")


def check_tensors(tensors: Tensors) -> None:
    """Each element must lie in one chunk, and each chunk in bytes of its own."""
    _require(isinstance(tensors, dict), "expected tensors by name")
    for name, entry in tensors.items():
        try:
            _check_entry(entry)
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
    places = sorted(
        (chunk["file"], chunk["start"], chunk["end"], name)
        for name, entry in tensors.items()
        for chunk in entry["chunks"]
    )
    for (file, _, end, name), (next_file, start, _, next_name) in itertools.pairwise(places):
        _require(file != next_file or end <= start, f"{name} and {next_name} share bytes")
    folders = {file.partition("/")[0] for file, *_ in places}
    _require(len(folders) <= 1, "it names several data folders")


def check_files(tensors: Tensors, root: Path, advice: str = "") -> None:
    sizes: dict[str, int] = {}
    for entry in tensors.values():
        for chunk in entry["chunks"]:
            sizes[chunk["file"]] = max(sizes.get(chunk["file"], 0), chunk["end"])
    for name, size in sizes.items():
        file = root / name
        if not file.is_file():
            raise ValueError(f"{file} is missing{advice}")
        if (found := file.stat().st_size) < size:
            raise ValueError(f"{file} is truncated: expected {size} bytes, but found {found}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _has(record: object, **kinds: type) -> bool:
    return isinstance(record, dict) and all(type(record.get(key)) is kinds[key] for key in kinds)


def _are_counts(values: list[Any]) -> bool:
    return all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _check_entry(entry: Any) -> None:
    _require(_has(entry, dtype=str, shape=list, chunks=list), "lacks a dtype, a shape or chunks")
    _require(entry["dtype"] in _DTYPES, f"has the unsupported dtype {entry['dtype']!r}")
    shape, itemsize = entry["shape"], _DTYPES[entry["dtype"]].itemsize
    _require(
        len(shape) <= _MAX_DIMENSIONS
        and _are_counts(shape)
        and _are_counts([math.prod(filter(None, shape)) * itemsize]),
        "has an impossible shape",
    )
    for chunk in entry["chunks"]:
        _check_chunk(chunk, len(shape), itemsize)
    _require(_tiles(shape, entry["chunks"]), f"has chunks that do not cover {shape} exactly once")


def _check_chunk(chunk: Any, dimensions: int, itemsize: int) -> None:
    _require(
        _has(chunk, offsets=list, shape=list, file=str, start=int, end=int, crc32=list)
        and len(chunk["offsets"]) == len(chunk["shape"]) == dimensions
        and _are_counts([*chunk["offsets"], *chunk["shape"], chunk["start"], chunk["end"]]),
        "has a malformed chunk",
    )
    _require(
        re.fullmatch(f"{DATA_FOLDER}/{DATA_FILE}", chunk["file"]),
        f"lies in {chunk['file']!r}, which is not one of the checkpoint's data files",
    )
    size = chunk["end"] - chunk["start"]
    _require(
        0 < size == math.prod(chunk["shape"]) * itemsize,
        f"has a chunk whose {size} bytes do not fit its shape and dtype",
    )
    _require(len(chunk["crc32"]) == -(-size // BLOCK_BYTES), "has a wrong number of checksums")


def _tiles(shape: list[int], chunks: list[dict[str, Any]]) -> bool:
    """Whether the chunks cover the shape without gaps or overlaps, in time linear in their number.

    Equal volumes are not enough, as a gap can make up for an overlap. So each coordinate of each
    axis is moved to a random place first. The signed volumes of a tiling still add up, and those
    of anything else do so with a chance below 2^-58.
    """
    moved: dict[tuple[int, int], int] = defaultdict(lambda: secrets.randbits(64))

    def volume(offsets: list[int], lengths: list[int]) -> int:
        sides = enumerate(zip(offsets, lengths, strict=True))
        return math.prod(
            moved[axis, start + length] - moved[axis, start] for axis, (start, length) in sides
        )

    covered = sum(volume(chunk["offsets"], chunk["shape"]) for chunk in chunks)
    return covered == volume([0] * len(shape), shape)
