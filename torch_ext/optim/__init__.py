"""Optimizers for a whole model, whose cost for a sparse gradient follows the rows in it.

Those rows get the update that a dense gradient would give them. The others, and their state, are
not touched: they neither decay nor coast on their momentum.
"""

from torch_ext.optim._adamw import AdamW
from torch_ext.optim._rowwise_adagrad import RowwiseAdagrad
from torch_ext.optim._sgd import SGD

__all__ = ["SGD", "AdamW", "RowwiseAdagrad"]
