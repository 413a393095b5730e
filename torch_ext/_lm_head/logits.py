"""A stand-in for logits, which records what is done to them until a loss takes them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ext._lm_head import loss
from torch_ext._lm_head.call import Call

SAMPLE_ROWS, SAMPLE_CLASSES = 4, 256


class Product(NamedTuple):
    """`scale * input @ weight.T`."""

    input: Tensor
    weight: Tensor
    scale: float | Tensor
    sample_input: Tensor

    def times(self, factor: float | Tensor) -> "Product":
        """`factor` is a scalar, or has a value for each class."""
        if isinstance(factor, Tensor) and factor.dim() == 1:
            return self._replace(weight=(self.weight * factor[:, None]).to(self.weight.dtype))
        return self._replace(scale=self.scale * factor)


@dataclasses.dataclass(eq=False, repr=False)
class LazyLogits:
    """`sum(products) + bias`, or `cap * tanh` of that.

    It is no Tensor, so no kernel can take it by mistake. It is a dataclass so that FSDP finds the
    tensors in it.
    """

    products: tuple[Product, ...]
    bias: Tensor | None
    cap: float | None
    # A corner of the real logits, to which all arithmetic is really applied.
    sample: Tensor
    # Of the coarsest dtype that the logits have had before.
    earlier_eps: float
    autocast_dtype: torch.dtype | None
    call: Call

    @staticmethod
    def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None) -> "LazyLogits":
        call.require_same_grad_mode()
        rows = input.detach().flatten(0, -2)[:SAMPLE_ROWS]
        sample = F.linear(rows, weight.detach()[:SAMPLE_CLASSES], _corner(bias))
        autocast_dtype = sample.dtype if torch.is_autocast_enabled(input.device.type) else None
        products = (Product(input, weight, 1.0, rows),)
        return LazyLogits(products, bias, None, sample, 0.0, autocast_dtype, call)

    def _require_usable(self) -> None:
        self.call.require_same_grad_mode()
        # Reading a freed tensor would crash the process.
        if not torch.compiler.is_compiling() and any(_is_freed(p.weight) for p in self.products):
            self.call.refuse("its output layer frees its weight before the loss is computed")

    def _with(self, **changes: Any) -> "LazyLogits":
        self._require_usable()
        return LazyLogits(
            changes.get("products", self.products),
            changes.get("bias", self.bias),
            changes.get("cap", self.cap),
            changes.get("sample", self.sample),
            max(self.eps, changes.get("eps", 0.0)),
            self.autocast_dtype,
            self.call,
        )

    # What a tensor tells about itself

    @property
    def shape(self) -> torch.Size:
        input, weight, _, _ = self.products[0]
        return torch.Size([*input.shape[:-1], weight.size(0)])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.sample.dtype

    @property
    def device(self) -> torch.device:
        return self.sample.device

    @property
    def eps(self) -> float:
        return max(self.earlier_eps, torch.finfo(self.dtype).eps)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:
        return f"LazyLogits(shape={list(self.shape)}, dtype={self.dtype})"

    # Arithmetic

    def __mul__(self, factor: Any) -> "LazyLogits":
        factor = self._as_factor(factor)
        sample = self.sample * _corner(factor)
        if self.cap is not None:
            return self._with(cap=self.cap * factor, sample=sample)
        products = tuple(each.times(factor) for each in self.products)
        bias = None if self.bias is None else _widened(self.bias) * factor
        return self._with(products=products, bias=bias, sample=sample)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LazyLogits":
        divisor = self._as_factor(divisor)
        return (self * (1 / _widened(divisor)))._with(sample=self.sample / _corner(divisor))

    def _as_factor(self, factor: Any) -> Any:
        if isinstance(factor, (int, float)):
            return factor
        if isinstance(factor, Tensor) and self.cap is None:
            if factor.numel() == 1 and factor.dim() <= self.ndim:
                return factor.reshape(())
            if _is_per_class(factor, self.shape):
                return factor.flatten()
        self.call.refuse("it scales its logits by a tensor that varies by row, or after a tanh")

    def __add__(self, other: Any) -> "LazyLogits":
        if self.cap is not None:
            self.call.refuse("it adds to its logits after a tanh")
        if isinstance(other, LazyLogits) and other.cap is None and other.shape == self.shape:
            products, bias, sample = self.products + other.products, other.bias, other.sample
            eps = other.eps
        elif isinstance(other, Tensor) and _is_per_class(other, self.shape):
            bias = other.flatten().clone()  # FSDP may free a parameter before the loss
            products, sample, eps = self.products, _corner(bias), 0.0
        else:
            self.call.refuse("it adds something other than a bias or a linear layer to its logits")
        if self.bias is not None:
            bias = self.bias if bias is None else _widened(self.bias) + bias
        return self._with(products=products, bias=bias, sample=self.sample + sample, eps=eps)

    __radd__ = __add__

    def tanh(self) -> "LazyLogits":
        if self.cap is not None:
            self.call.refuse("it applies tanh to its logits twice")
        return self._with(cap=1.0, sample=self.sample.tanh())

    # Casts. The loss has its own precision, so they only decide the dtype of the result.

    def to(self, *args: Any, **kwargs: Any) -> "LazyLogits":
        sample = self.sample.to(*args, **kwargs)
        if not sample.is_floating_point() or sample.element_size() < 2:
            self.call.refuse(f"it casts its logits to {sample.dtype}")
        return self._with(sample=sample)

    def contiguous(self) -> "LazyLogits":
        return self._with()

    # Shapes. The classes stay the last dimension.

    def _with_rows(self, rearrange: Callable[[Tensor], Tensor]) -> "LazyLogits":
        products = tuple(each._replace(input=rearrange(each.input)) for each in self.products)
        return self._with(products=products)

    def reshape(self, *shape: Any) -> "LazyLogits":
        *rows, classes = torch.empty(self.shape, device="meta").reshape(*shape).shape
        if classes != self.shape[-1]:
            self.call.refuse(f"it reshapes logits of {list(self.shape)} to {[*rows, classes]}")
        return self._with_rows(lambda input: input.reshape(*rows, input.size(-1)))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "LazyLogits":
        flat = torch.empty(self.shape, device="meta").flatten(start_dim, end_dim)
        return self.reshape(flat.shape)

    def __getitem__(self, index: Any) -> "LazyLogits":
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(each is ... for each in parts):
            parts.append(...)
        if any(each is None for each in parts):
            self.call.refuse("it indexes its logits with None")
        place = [each is ... for each in parts].index(True)
        spanned = sum(_dimensions_indexed(each) for each in parts) - 1
        parts[place : place + 1] = [slice(None)] * (self.ndim - spanned)
        *rows, kept = parts
        if not isinstance(kept, slice) or kept.start not in (None, 0) or kept.step is not None:
            self.call.refuse("it picks classes from its logits, other than the first so many")
        sliced = self._with_rows(lambda input: input[tuple(rows)])
        return sliced if kept.stop is None else sliced._first_classes(kept.stop)

    def _first_classes(self, stop: int) -> "LazyLogits":
        products = tuple(each._replace(weight=each.weight[:stop]) for each in self.products)
        return self._with(
            products=products,
            bias=None if self.bias is None else self.bias[:stop],
            sample=self.sample[:, : len(products[0].weight)],
        )

    # Results

    def _factors(self) -> loss.Factors:
        # cap * tanh(z) is a softcap on cap * z.
        cap = 1.0 if self.cap is None else self.cap
        inputs = [_scaled(each.input, each.scale * cap) for each in self.products]
        weights = [each.weight for each in self.products]
        bias = None if self.bias is None else _scaled(self.bias, cap)
        return loss.Factors(inputs, weights, bias, None if self.cap is None else abs(cap))

    def _autocast_as_the_layer(self) -> torch.autocast:
        device = self.products[0].weight.device
        return torch.autocast(device.type, self.autocast_dtype, self.autocast_dtype is not None)

    def multiply_out(self) -> Tensor:
        with self._autocast_as_the_layer():
            return loss.multiply_out(self._factors())

    def logsumexp(self, dim: int, keepdim: bool = False) -> Tensor:
        if dim not in (-1, self.ndim - 1):
            self.call.refuse("it takes a logsumexp over rows")
        rows = self.flatten(0, -2)
        with self._autocast_as_the_layer():
            result = loss.logsumexp(rows._factors()).view(self.shape[:-1])
        return (result[..., None] if keepdim else result).to(self.device, self.dtype)

    def _cross_entropy(self, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
        device = self.products[0].weight.device
        weight = None if weight is None else weight.to(device)
        with self._autocast_as_the_layer():
            return loss.cross_entropy(self._factors(), target.to(device), weight, *options)

    @torch.no_grad()
    def _check_sample(self) -> None:
        products = tuple(
            each._replace(input=each.sample_input, weight=each.weight[:SAMPLE_CLASSES])
            for each in self.products
        )
        corner = dataclasses.replace(self, products=products, bias=_corner(self.bias))
        self.call.require_close("a sample of logits", corner.multiply_out(), self.sample, self.eps)

    # Dispatch

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy:
            return _cross_entropy(*args, **kwargs)
        if function in (torch.tanh, F.tanh):
            return args[0].tanh()
        if function is torch.logsumexp:
            return LazyLogits.logsumexp(*args, **kwargs)
        if function in _COMMUTATIVE and not kwargs:
            first, second = args if isinstance(args[0], LazyLogits) else args[::-1]
            return _COMMUTATIVE[function](first, second)
        given = [*args, *kwargs.values()]
        given += [each for part in given if isinstance(part, (list, tuple)) for each in part]
        logits = next(each for each in given if isinstance(each, LazyLogits))
        logits.call.refuse(f"it calls `{function.__name__}` on its logits")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.call.refuse(f"it needs `{name}` of its logits")

    def _refuse_operator(self, *others: Any) -> NoReturn:
        self.call.refuse("it subtracts, compares, iterates over or writes to its logits")

    __sub__ = __rsub__ = __neg__ = __pow__ = __rtruediv__ = __matmul__ = _refuse_operator
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __iter__ = _refuse_operator
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_operator

    __hash__ = object.__hash__

    # Last, as it hides the builtin from the annotations that follow it.
    def float(self) -> "LazyLogits":
        return self.to(torch.float32)


# The FSDP of PyTorch 2.11 looks only into containers that are registered.
torch.export.register_dataclass(LazyLogits)

_COMMUTATIVE: dict[Any, Callable[[LazyLogits, Any], LazyLogits]] = {
    torch.add: LazyLogits.__add__,
    Tensor.add: LazyLogits.__add__,
    torch.mul: LazyLogits.__mul__,
    Tensor.mul: LazyLogits.__mul__,
}


def _cross_entropy(
    input: LazyLogits,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Takes the arguments of `F.cross_entropy`."""
    call = input.call
    input._require_usable()
    if input.ndim != 2 or target.shape != input.shape[:1] or target.dtype.is_floating_point:
        call.refuse(
            f"it calls cross_entropy on logits of {list(input.shape)} and {target.dtype} targets "
            f"of {list(target.shape)}, not on [rows, classes] and one class id a row"
        )
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        call.refuse("it gives cross_entropy a reduction other than 'mean', 'sum' or 'none'")
    if call.checks:
        input._check_sample()
    call.has_loss = True
    result = input._cross_entropy(target, weight, reduction, ignore_index, label_smoothing)
    is_widened = torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64
    return result.to(input.device, torch.float32 if is_widened else input.dtype)


def _corner(value: Any) -> Any:
    """The part of a scalar or a bias that goes with the sample."""
    if not isinstance(value, Tensor):
        return value
    return value.detach()[:SAMPLE_CLASSES] if value.dim() > 0 else value.detach()


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype != torch.float64
    return value.float() if is_narrow else value


def _scaled(tensor: Tensor, scale: float | Tensor) -> Tensor:
    return tensor * scale if isinstance(scale, Tensor) or scale != 1 else tensor


def _is_per_class(tensor: Tensor, shape: torch.Size) -> bool:
    return 0 < tensor.dim() <= len(shape) and tensor.numel() == tensor.size(-1) == shape[-1]


def _dimensions_indexed(part: Any) -> int:
    return part.dim() if isinstance(part, Tensor) and part.dtype == torch.bool else 1


def _is_freed(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == 0
