"""Questions about DTensors that do not import them, which is slow."""

from typing import Any

from torch import Tensor


def is_dtensor(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def is_mesh(value: object) -> bool:
    return hasattr(value, "mesh_dim_names")


def splits_of(tensor: Any) -> list[tuple[str, int, int]]:
    """For each mesh dimension that splits `tensor`: how, this part's index, and how many parts.

    A mesh remembers, even through a file, the place of the rank that made it.
    """
    if not is_dtensor(tensor):
        return []
    mesh = tensor.device_mesh
    return [
        (str(placement), mesh.get_coordinate()[axis], mesh.size(axis))
        for axis, placement in enumerate(tensor.placements)
        if mesh.size(axis) > 1 and not placement.is_replicate()
    ]


def to_whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor
