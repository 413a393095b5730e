"""A checkpoint's files, as storage for torch.distributed.checkpoint, whose own needs pickle.

    index.json            each tensor's dtype and shape, and where its chunks are
    data-<id>/<rank>.bin  the chunks that a rank wrote, as raw bytes

A save fills a new data folder, and takes effect when it replaces the index.
"""

import json
import math
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

VERSION = 1
INDEX = "index.json"
# Each block has a checksum, so a rank reads little more of a chunk than it needs.
BLOCK_BYTES = 16 << 20


def _checksums(data: Tensor) -> list[int]:
    starts = range(0, len(data), BLOCK_BYTES)
    return [zlib.crc32(data[start : start + BLOCK_BYTES].numpy().data) for start in starts]


def _digest(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def _check_sizes(path: Path, tensors: dict[str, Any], advice: str = "") -> None:
    sizes: dict[str, int] = {}
    for entry in tensors.values():
        for chunk in entry["chunks"]:
            sizes[chunk["file"]] = max(sizes.get(chunk["file"], 0), chunk["end"])
    for name, size in sizes.items():
        file = path / name
        if not file.is_file():
            raise ValueError(f"{file} is missing{advice}")
        if (found := file.stat().st_size) < size:
            raise ValueError(f"{file} is truncated: expected {size} bytes, but found {found}")


class Writer(dcp.FileSystemWriter):
    """`save_id`, 32 hexadecimal digits, is new for each save and the same on all ranks."""

    def __init__(self, path: Path, save_id: str, rank: int) -> None:
        self.root, self.folder = path, path / f"data-{save_id}"
        self.file = f"{self.folder.name}/{rank}.bin"
        super().__init__(self.folder)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results = []
        with open(self.root / self.file, "wb") as stream:
            for item in plan.items:
                tensor: Any = planner.resolve_data(item)
                data = torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")
                if len(data):
                    data.view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
                start = stream.tell()
                stream.write(data.numpy().data)
                chunk = {
                    "offsets": list(item.index.offset or [0] * tensor.dim()),
                    "shape": list(tensor.shape),
                    "file": self.file,
                    "start": start,
                    "end": stream.tell(),
                    "crc32": _checksums(data),
                }
                results.append(WriteResult(item.index, len(data), chunk))
        _flush(self.root / self.file)
        return _done(results)

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        tensors: dict[str, Any] = {
            name: {
                "dtype": str(entry.properties.dtype).removeprefix("torch."),
                "shape": list(entry.size),
                "chunks": [],
            }
            for name, entry in metadata.state_dict_metadata.items()
        }
        for of_rank in results:
            for result in of_rank:
                if result.size_in_bytes:
                    tensors[result.index.fqn]["chunks"].append(result.storage_data)
        _check_sizes(self.root, tensors, ". All ranks must save to one shared folder")
        index = {"version": VERSION, "crc32": _digest(tensors), "tensors": tensors}
        draft = self.folder / INDEX
        draft.write_text(json.dumps(index))
        for written in draft, self.folder, self.root:
            _flush(written)
        draft.replace(self.root / INDEX)
        _flush(self.root)
        for other in self.root.iterdir():
            if other != self.folder and re.fullmatch("data-[0-9a-f]{32}", other.name):
                shutil.rmtree(other, ignore_errors=True)  # if not now, then by the next save


class Reader(dcp.FileSystemReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.root = path
        try:
            index = json.loads((path / INDEX).read_bytes())
            version, digest, self.tensors = index["version"], index["crc32"], index["tensors"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path / INDEX} is truncated or damaged ({error})") from error
        if version != VERSION:
            raise ValueError(f"expected format version {VERSION}, but {path} has {version}")
        if digest != _digest(self.tensors):
            raise ValueError(f"{path / INDEX} is damaged: its checksum is wrong")
        _check_sizes(path, self.tensors)

    def layout(self, name: str) -> Tensor:
        """A meta tensor of the saved shape and dtype."""
        entry = self.tensors[name]
        return torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="meta")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        entries: dict[str, Any] = {}
        places = {}
        for name, entry in self.tensors.items():
            layout, chunks = self.layout(name), []
            for chunk in entry["chunks"]:
                offsets = torch.Size(chunk["offsets"])
                chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(chunk["shape"])))
                places[name, offsets] = chunk
            properties = TensorProperties(layout.dtype)
            entries[name] = dcp.TensorStorageMetadata(properties, layout.shape, chunks)
        return dcp.Metadata(entries, storage_data=places)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            if 0 in item.lengths:
                continue
            name = item.storage_index.fqn
            chunk = self.storage_data[name, item.storage_index.offset]
            row_bytes = (chunk["end"] - chunk["start"]) // math.prod(chunk["shape"][:1])
            start = sum(item.storage_offsets[:1]) * row_bytes
            data = self._read(name, chunk, start, start + math.prod(item.lengths[:1]) * row_bytes)
            rows = data.view(self.layout(name).dtype).view([*item.lengths[:1], *chunk["shape"][1:]])
            for axis in range(1, rows.dim()):
                rows = rows.narrow(axis, item.storage_offsets[axis], item.lengths[axis])
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(rows))
        return _done(None)

    def _read(self, name: str, chunk: dict[str, Any], start: int, end: int) -> Tensor:
        """These bytes of a chunk, after checking the blocks that hold them."""
        first, last = start // BLOCK_BYTES, math.ceil(end / BLOCK_BYTES)
        skipped = first * BLOCK_BYTES
        length = min(last * BLOCK_BYTES, chunk["end"] - chunk["start"]) - skipped
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        with open(self.root / chunk["file"], "rb") as stream:
            stream.seek(chunk["start"] + skipped)
            stream.readinto(data.numpy().data)
        if _checksums(data) != chunk["crc32"][first:last]:
            raise ValueError(f"{self.root / chunk['file']} is damaged: {name} fails its checksum")
        return data[start - skipped : end - skipped]
