"""A head on several ranks beside the one layer that it stands for."""

import torch
from torch.testing import assert_close

import torch_ext as te

# How the head takes its rows.
MODES = [{}, {"max_rows": 9}, {"replicated_input": True}, {"replicated_input": True, "max_rows": 9}]
# Rows on each of three ranks. One rank takes them all.
UNEVEN_ROWS = [(5, 1, 3), (4, 0, 2)]


def own_rows(head, counts):
    """This rank's slice of the whole batch."""
    if head.replicated_input or head.group_size == 1:
        return slice(None)
    return slice(sum(counts[: head.rank]), sum(counts[: head.rank + 1]))


def own_classes(head):
    return slice(head.class_start, head.class_end)


def data_parallel_ranks(head):
    """The objective is the mean over this many ranks, and a row's gradient this many times its."""
    return 1 if head.replicated_input else head.group_size


def assert_same_layer_gradients(head, linear):
    for name, whole in linear.named_parameters():
        assert_close(getattr(head, name).grad.to_dense(), whole.grad[own_classes(head)])


def leaf(tensor):
    return tensor.detach().clone().requires_grad_()


def rows_in(sparse_grad):
    return sparse_grad.coalesce().indices()[0]


def whole_sample(head):
    """The classes that got a gradient on any rank, in order."""
    grad = head.weight.grad
    used = torch.zeros(head.num_classes, device=grad.device)
    used[own_classes(head)][rows_in(grad) if grad.is_sparse else grad.any(1)] = 1
    return (te.distributed.all_reduce(used) if head.group_size > 1 else used).nonzero()[:, 0]
