"""A fused, class-sharded FC-softmax and other fast ops for PyTorch.

For C++ programs, `library_path` is the shared library, and `cmake_prefix_path` is where
`find_package(TorchExt)` should look.
"""

import pkgutil

# In a checkout this folder hides the installed one, which holds the compiled library.
__path__ = pkgutil.extend_path(__path__, __name__)

from torch_ext import _flops, _onnx, distributed, optim  # noqa: F401 (they register their rules)
from torch_ext._channel_shuffle import ChannelShuffle, channel_shuffle
from torch_ext._checkpoint import load_checkpoint, save_checkpoint
from torch_ext._clip_grad import clip_grad_norm_
from torch_ext._fc_softmax import fc_softmax_loss
from torch_ext._head import DistributedFCSoftmax
from torch_ext._library import cmake_prefix_path, empty_cache, library_path
from torch_ext._lm_head.fuse import fuse_lm_head
from torch_ext._log_probs import LogProbs, fc_log_probs
from torch_ext._minmax import maximum, maximum_grad, minimum, minimum_grad
from torch_ext._scatter import scatter
from torch_ext._shards.gather import full_state_dict
from torch_ext._shards.wrappers import exclude_from_ddp

__version__ = "0.3.0"
__all__ = [
    "ChannelShuffle",
    "DistributedFCSoftmax",
    "LogProbs",
    "channel_shuffle",
    "clip_grad_norm_",
    "cmake_prefix_path",
    "distributed",
    "empty_cache",
    "exclude_from_ddp",
    "fc_log_probs",
    "fc_softmax_loss",
    "full_state_dict",
    "fuse_lm_head",
    "library_path",
    "load_checkpoint",
    "maximum",
    "maximum_grad",
    "minimum",
    "minimum_grad",
    "optim",
    "save_checkpoint",
    "scatter",
]
