import torch

REDUCTIONS = [None, "sum", "mean", "prod", "max", "min"]
TORCH_NAMES = {"sum": "sum", "mean": "mean", "prod": "prod", "max": "amax", "min": "amin"}


def scatter(input, dim, index, src, reduce=None, include_self=True):
    """Lists each value that takes part beside its flat place in the output, and reduces the lists.

    PyTorch alone would give a gradient to overwritten duplicates, and count an excluded input
    among the ties.
    """
    corner = [slice(size) for size in index.shape]
    values = src[tuple(corner)].flatten()
    corner[dim] = slice(None)
    own = torch.arange(input.numel(), device=input.device)
    index = index.long()
    index = torch.where(index < 0, index + input.shape[dim], index)
    places = own.view(input.shape)[tuple(corner)].gather(dim, index).flatten()

    kept = own if include_self else own[torch.bincount(places, minlength=len(own)) == 0]
    places = torch.cat([kept, places])
    values = torch.cat([input.flatten()[kept], values])
    if reduce is None:
        order = torch.arange(len(places), device=input.device)
        return values[own.scatter_reduce(0, places, order, "amax", include_self=False)].view_as(
            input
        )
    blank = torch.full_like(own, torch.nan if input.is_floating_point() else 0, dtype=input.dtype)
    output = blank.scatter_reduce(0, places, values, TORCH_NAMES[reduce], include_self=False)
    return output.view_as(input)
