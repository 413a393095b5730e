// Puts at::parallel_for on PyTorch's own threads. The build includes this first in every C++ file.
//
// ATen's headers would either compile the loop against the compiler's OpenMP runtime, which need
// not be PyTorch's and then ignores torch.set_num_threads, or quietly run it on one thread.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <stdexcept>

// Tells at::parallel_for that the function below exists.
#define INTRA_OP_PARALLEL

namespace at::internal {

template <class Body>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain_size, const Body& body) {
  // PyTorch's C interface would turn an exception into a bare status, so the first one is kept.
  struct Loop {
    const Body& body;
    std::atomic_flag failed;
    std::exception_ptr error;
  } loop{.body = body};
  const auto run_part = [](int64_t part_begin, int64_t part_end, void* context) {
    auto& shared = *static_cast<Loop*>(context);
    try {
      shared.body(part_begin, part_end);
    } catch (...) {
      if (!shared.failed.test_and_set()) shared.error = std::current_exception();
    }
  };
  if (torch_parallel_for(begin, end, grain_size, run_part, &loop) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("torch_ext: PyTorch could not start a parallel loop");
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace at::internal
