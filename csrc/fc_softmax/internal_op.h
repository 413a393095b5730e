// Each internal op has two names. `_sharded_NAME` holds collectives, so torch_ext/_head.py makes
// compilers keep its calls in order. They remain free to drop or recompute `_NAME`.
#pragma once

#include <torch/library.h>

#include <array>
#include <string>

#include "collectives/group.h"
#include "core/dispatcher.h"

namespace torch_ext::fc_softmax {

inline std::array<std::string, 2> internal_names(const std::string& name) {
  return {"torch_ext::_" + name, "torch_ext::_sharded_" + name};
}

template <class Kernel, class MetaKernel>
void define_internal_op(torch::Library& library, const char* name, const char* signature,
                        Kernel kernel, MetaKernel meta_kernel) {
  for (const std::string& full_name : internal_names(name)) {
    library.def((full_name + signature).c_str());
    library.impl(full_name.c_str(), torch::dispatch(c10::kCPU, kernel));
    library.impl(full_name.c_str(), torch::dispatch(c10::kCUDA, kernel));
    library.impl(full_name.c_str(), torch::dispatch(c10::kMeta, meta_kernel));
  }
}

inline void call_below_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.callBoxed(stack);
}

// For an op whose results have no gradient.
inline void detach_results(torch::Library& library, const char* name) {
  for (const std::string& full_name : internal_names(name)) {
    library.impl(
        full_name.c_str(),
        torch::dispatch(c10::kAutograd,
                        torch::CppFunction::makeFromBoxedFunction<&call_below_autograd>()));
  }
}

// Handles on both names. Keep it in a static.
template <class Function>
class InternalOp {
 public:
  explicit InternalOp(const char* name)
      : alone_(find_op<Function>(internal_names(name)[0].c_str())),
        sharded_(find_op<Function>(internal_names(name)[1].c_str())) {}

  const c10::TypedOperatorHandle<Function>& on(std::string_view group) const {
    return Group(group).size() > 1 ? sharded_ : alone_;
  }

 private:
  c10::TypedOperatorHandle<Function> alone_;
  c10::TypedOperatorHandle<Function> sharded_;
};

}  // namespace torch_ext::fc_softmax
