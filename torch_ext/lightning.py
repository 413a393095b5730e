"""Trains sharded heads with Lightning: `Trainer(strategy=ShardedHeadStrategy())`."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from torch_ext._regroup import made_whole, shard_early_heads
from torch_ext._shards.gather import gather
from torch_ext._shards.mark import sharded_heads
from torch_ext._shards.wrappers import exclude_from_ddp, needs_ddp

__all__ = ["ShardedHeadStrategy"]


class ShardedHeadStrategy(DDPStrategy):
    """DDPStrategy, with its arguments, for a model that holds a DistributedFCSoftmax.

    It shards a head that was made before there was a process group, keeps the shards out of DDP,
    and writes checkpoints of whole tensors, which load on any number of ranks.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._until_teardown = ExitStack()
        self._has_failed = False

    def setup_environment(self) -> None:
        super().setup_environment()
        self._has_failed = False
        if self.lightning_module is not None:
            # Before the callbacks' setup, where weight averaging copies the model.
            shard_early_heads(self.lightning_module)

    def setup(self, trainer: Trainer) -> None:
        model = self.lightning_module
        assert model is not None
        shard_early_heads(model)
        for name, value in model.hparams.items():
            if isinstance(value, nn.Module) and sharded_heads(value):
                raise TypeError(
                    "DistributedFCSoftmax: a checkpoint would pickle one rank's classes among the "
                    f'hyperparameters. Call self.save_hyperparameters(ignore=["{name}"])'
                )
        exclude_from_ddp(model)
        super().setup(trainer)
        if trainer.state.fn == TrainerFn.PREDICTING:
            # Here Lightning gives the ranks unequal numbers of batches.
            self._until_teardown.enter_context(made_whole(model))

    def configure_ddp(self) -> None:
        assert self.model is not None
        if needs_ddp(self.model):
            super().configure_ddp()
        else:
            _sync_module_states(self.model)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(gather(checkpoint, self.is_global_zero), *args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)

    def teardown(self) -> None:
        self._until_teardown.close()
        super().teardown()
        if self._start_method != "popen" and not self._has_failed:
            # These processes are about to end, and one hands its weights to their parent.
            assert self.lightning_module is not None
            keep = self.local_rank == 0
            self.lightning_module.register_state_dict_post_hook(
                lambda _, state, *rest: state.update(gather(state, keep))
            )
