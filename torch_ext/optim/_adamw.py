from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from torch_ext.optim._base import Group, RowOptimizer, Update, dense_batches


class AdamW(RowOptimizer):
    """`torch.optim.AdamW`, which for a sparse gradient updates only the rows in it.

    The bias correction counts the parameter's steps, not each row's, as `SparseAdam`'s does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def _check_options(self, group: Group) -> None:
        super()._check_options(group)
        betas = group["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{self._name}: expected two betas in [0, 1), but got {betas}")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _step_count(self, update: Update, fused: bool) -> Tensor:
        """A fused kernel reads it on the device. For the others the host does, without a wait."""
        if not fused and update.weights.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{self._name}: the host counts this parameter's steps, which a CUDA graph would "
                "not replay. Call step() outside the graph"
            )
        state = self.state[update.parameter]
        device = update.weights.device if fused else "cpu"
        state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=device)
        return state["step"]

    def _step_group(self, group: Group, updates: list[Update]) -> None:
        options: dict[str, Any] = {
            name: float(group[name]) for name in ("lr", "eps", "weight_decay")
        }
        options["beta1"], options["beta2"] = map(float, group["betas"])
        for update in updates:
            if update.ids is not None:
                step = float(self._step_count(update, fused=False).add_(1))
                update.step_rows("AdamW", step=step, **options)
        for fused, batch in dense_batches(updates):
            adamw(
                [each.weights for each in batch],
                [each.values for each in batch],
                [each.states[0] for each in batch],
                [each.states[1] for each in batch],
                [],
                [self._step_count(each, fused) for each in batch],
                foreach=False,
                fused=fused,
                amsgrad=False,
                maximize=False,
                **options,
            )
