#pragma once

#include <c10/util/FunctionRef.h>

#include "core/dtype.h"

namespace torch_ext {
namespace minmax {

// The inputs by number. A "side" is kX or kY.
constexpr int kX = 0, kY = 1, kGrad = 2;
constexpr int kNone = -1, kBoth = 2;

struct Input {
  const void* data;
  // Where `data` is null, the bits of a CPU scalar, which reach a GPU among the kernel's arguments.
  uint64_t scalar;
  int64_t strides[kMaxDims];  // in elements
};

// Dimensions are merged where they can be, and listed from the innermost out. Outputs are dense in
// that order.
struct Args {
  ScalarType dtype;
  bool maximum, split_ties;
  int dims;
  int64_t sizes[kMaxDims];
  Input inputs[3];   // x and y; in backward, the arguments of gradients() in math.h
  void* outputs[2];  // the result, or the gradients of x and y, of which one may be null
  int summed;        // the gradient that is summed, or kNone, or on a CPU kBoth
  // Bit kX or kY is set where that input is broadcast. If any gradient is summed, only the
  // summed ones' bits are.
  uint8_t broadcast[kMaxDims];
  c10::function_ref<void*(int64_t bytes)> allocate_scratch;
};

// Calls body(T{}, std::bool_constant<backward>{}). Backward's integers are all int64.
template <class Body>
void dispatch(const Args& args, const Body& body) {
  dispatch_among<float, double, c10::BFloat16, c10::Half, int64_t>(args.dtype, [&](auto zero) {
    const bool backward = args.inputs[kGrad].data != nullptr;
    backward ? body(zero, std::true_type{}) : body(zero, std::false_type{});
  });
  dispatch_among<int32_t, int16_t, int8_t, uint8_t>(
      args.dtype == ScalarType::Bool ? ScalarType::Byte : args.dtype,
      [&](auto zero) { body(zero, std::false_type{}); });
}

}  // namespace minmax

TE_DECLARE_KERNEL(minmax::Args);

}  // namespace torch_ext
