#pragma once

#include <ATen/FuncTorchTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace torch_ext {

// False where an op may skip its autograd function, which costs more than a small kernel. A
// forward-mode tangent counts, so that the function refuses it and it is not silently dropped.
inline bool needs_autograd(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
         tensor._fw_grad(/*level=*/0).defined();
}

inline bool any_needs_autograd(std::initializer_list<std::optional<at::Tensor>> tensors) {
  return std::ranges::any_of(tensors,
                             [](const auto& tensor) { return tensor && needs_autograd(*tensor); });
}

// torch.func cannot run a C++ autograd function, and its own refusal names no op.
inline void refuse_torch_func(const char* op) {
  const auto& transforms = at::functorch::functorchTLSAccessor();
  if (!transforms) return;
  try {
    transforms->checkSupportsCppAutogradFunction();
  } catch (const c10::Error&) {
    TORCH_CHECK(false, op,
                ": torch.func's functorch transforms cannot differentiate this op. Use "
                "torch.autograd.grad or backward");
  }
}

// The Autograd kernel of kOp. Function is its autograd function, which takes the same arguments.
template <class Function, auto kOp, class... Args>
auto with_autograd(const char* op, const Args&... args) {
  const auto is_recorded = []<class T>(const T& arg) {
    if constexpr (std::is_same_v<T, at::Tensor>) return needs_autograd(arg);
    if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) return arg && needs_autograd(*arg);
    return false;
  };
  if ((is_recorded(args) || ...)) {
    refuse_torch_func(op);
    return Function::apply(args...);
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  return kOp(args...);
}

}  // namespace torch_ext
