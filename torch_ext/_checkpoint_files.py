"""A checkpoint's data files, each of which holds one rank's chunks as raw bytes.

The planners of torch.distributed.checkpoint say which parts of a tensor a rank holds. Its own
storage would need pickle, and its own saving NumPy.
"""

import math
import warnings
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from torch_ext import _checkpoint_index as index
from torch_ext._checkpoint_folder import flush
from torch_ext._checkpoint_ranks import as_bytes

# A tensor's name, and the offsets of one of its chunks. None stands for all chunks of no elements.
ChunkId = tuple[str, tuple[int, ...] | None]


def _checksums(data: bytearray) -> list[int]:
    view, size = memoryview(data), index.BLOCK_BYTES
    return [zlib.crc32(view[start : start + size]) for start in range(0, len(data), size)]


class Writer:
    """The chunks that this rank holds of some tensors."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        self._planner.set_up_planner(tensors)
        self._items: dict[ChunkId, Any] = {}
        for item in self._planner.create_local_plan().items:
            assert item.tensor_data is not None
            chunk = item.tensor_data.chunk
            self._items[item.index.fqn, None if 0 in chunk.sizes else tuple(chunk.offsets)] = item

    def chunk_ids(self) -> list[ChunkId]:
        return list(self._items)

    def write(self, root: Path, file: str, skipped: set[ChunkId]) -> index.Tensors:
        """Appends the chunks that are not `skipped` to a file, and returns their index entries."""
        tensors: index.Tensors = {}
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        with open(root / file, "ab") as stream:
            for (name, offsets), item in self._items.items():
                if (name, offsets) in skipped:
                    continue
                tensor: Any = self._planner.resolve_data(item)
                dtype = str(tensor.dtype).removeprefix("torch.")
                whole = {"dtype": dtype, "shape": list(item.tensor_data.size), "chunks": []}
                chunks = tensors.setdefault(name, whole)["chunks"]
                if offsets is None:
                    continue
                data, start = as_bytes(tensor), stream.tell()
                stream.write(data)
                chunks.append(
                    {
                        "offsets": list(offsets),
                        "shape": list(tensor.shape),
                        "file": file,
                        "start": start,
                        "end": stream.tell(),
                        "crc32": _checksums(data),
                    }
                )
            flush(stream)
        return tensors


def join_entries(written: list[index.Tensors]) -> index.Tensors:
    """One index entry for each tensor, from those that the ranks' writers returned."""
    tensors: index.Tensors = {}
    for of_rank in written:
        for name, entry in of_rank.items():
            whole = tensors.setdefault(name, {**entry, "chunks": []})
            if (whole["dtype"], whole["shape"]) != (entry["dtype"], entry["shape"]):
                raise ValueError(f"the dtype or shape of {name} differs between ranks")
            whole["chunks"] += entry["chunks"]
    return tensors


class Reader(dcp.FileSystemReader):
    """Takes the tensors of an index that has been checked."""

    def __init__(self, root: Path, tensors: index.Tensors) -> None:
        super().__init__(root)
        self.root, self.tensors = root, tensors
        self.layouts = {name: index.layout(entry) for name, entry in tensors.items()}

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Reads this rank's part of each tensor into it."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(tensors, storage_reader=self, planner=planner, no_dist=True)
        except dcp.CheckpointException as wrapper:
            raise wrapper.failures[min(wrapper.failures)][0] from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        entries: dict[str, Any] = {}
        places = {}
        for name, entry in self.tensors.items():
            layout, chunks = self.layouts[name], []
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
            rows = data.view(self.layouts[name].dtype).view(
                [*item.lengths[:1], *chunk["shape"][1:]]
            )
            for axis in range(1, rows.dim()):
                rows = rows.narrow(axis, item.storage_offsets[axis], item.lengths[axis])
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(rows))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(self, name: str, chunk: dict[str, Any], start: int, end: int) -> Tensor:
        """These bytes of a chunk, after checking the blocks that hold them."""
        first, last = start // index.BLOCK_BYTES, math.ceil(end / index.BLOCK_BYTES)
        skipped = first * index.BLOCK_BYTES
        data = bytearray(min(last * index.BLOCK_BYTES, chunk["end"] - chunk["start"]) - skipped)
        with open(self.root / chunk["file"], "rb") as stream:
            stream.seek(chunk["start"] + skipped)
            stream.readinto(data)
        if _checksums(data) != chunk["crc32"][first:last]:
            raise ValueError(f"{self.root / chunk['file']} is damaged: {name} fails its checksum")
        return torch.frombuffer(data, dtype=torch.uint8)[start - skipped : end - skipped]
