#include "minmax/broadcast.h"

#include <numeric>

#include "core/allocate.h"

namespace torch_ext::minmax {
namespace {

using at::Tensor;
using c10::SymInt;

bool is_one(const SymInt& size) {
  return TORCH_GUARD_OR_FALSE(size.sym_eq(1));
}

// Shapes are aligned at their last dimension, and padded in front.
template <class Int>
Int padded(c10::ArrayRef<Int> values, int64_t dim, size_t dims, int64_t padding) {
  const int64_t index = dim - static_cast<int64_t>(dims - values.size());
  return index < 0 ? Int(padding) : values[index];
}

}  // namespace

Broadcast::Broadcast(const char* op, const Tensor& x, const Tensor& y) {
  const int64_t dims = std::max(x.dim(), y.dim());
  for (int64_t dim = 0; dim < dims; ++dim) {
    const SymInt x_size = padded(x.sym_sizes(), dim, dims, 1);
    const SymInt y_size = padded(y.sym_sizes(), dim, dims, 1);
    const bool takes_y = is_one(x_size);
    if (!takes_y && !is_one(y_size)) {
      TORCH_SYM_CHECK(x_size.sym_eq(y_size), op, ": x and y must have shapes that broadcast, got ",
                      x.sym_sizes(), " and ", y.sym_sizes());
    }
    sizes_.push_back(takes_y ? y_size : x_size);
  }
  order_.resize(dims);
  std::iota(order_.rbegin(), order_.rend(), 0);
  sort_by_stride(x, y);
}

// As in PyTorch's own elementwise ops, x decides where it can, and a broadcast dimension cannot.
void Broadcast::sort_by_stride(const Tensor& x, const Tensor& y) {
  const auto stride = [&](const Tensor& tensor, int64_t dim) -> SymInt {
    const bool broadcast =
        is_one(padded(tensor.sym_sizes(), dim, sizes_.size(), 1)) && !is_one(sizes_[dim]);
    return broadcast ? 0 : padded(tensor.sym_strides(), dim, sizes_.size(), 0);
  };
  const auto belongs_outside = [&](int64_t dim, int64_t other) -> std::optional<bool> {
    for (const Tensor* tensor : {&x, &y}) {
      const SymInt a = stride(*tensor, dim);
      const SymInt b = stride(*tensor, other);
      if (TORCH_GUARD_OR_FALSE(a.sym_eq(0)) || TORCH_GUARD_OR_FALSE(b.sym_eq(0))) continue;
      if (TORCH_GUARD_OR_FALSE(a.sym_lt(b))) return false;
      if (TORCH_GUARD_OR_FALSE(a.sym_gt(b))) return true;
      if (is_one(sizes_[other]) && !is_one(sizes_[dim])) return true;
    }
    return std::nullopt;
  };
  for (int64_t next = 1; next < std::ssize(order_); ++next) {
    for (int64_t moving = next, inner = next - 1; inner >= 0; --inner) {
      const std::optional<bool> outside = belongs_outside(order_[inner], order_[moving]);
      if (!outside) continue;
      if (!*outside) break;
      std::swap(order_[inner], order_[moving]);
      moving = inner;
    }
  }
}

Tensor Broadcast::allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options) const {
  const auto missing = static_cast<int64_t>(sizes_.size() - sizes.size());
  c10::SymDimVector strides(sizes.size());
  SymInt stride = 1;
  for (const int64_t dim : order_) {
    if (dim < missing) continue;
    strides[dim - missing] = stride;
    stride *= sizes[dim - missing].max(1);
  }
  return allocate_strided(sizes, strides, options);
}

bool Broadcast::describe(c10::ArrayRef<const Tensor*> inputs, Args& args) const {
  const size_t dims = sizes_.size();
  args.dims = 0;
  args.sizes[0] = 1;
  for (const int64_t dim : order_) {
    const int64_t size = sizes_[dim].as_int_unchecked();
    if (size == 1) continue;
    const auto broadcast = [&](size_t input) {
      return padded(inputs[input]->sizes(), dim, dims, 1) == 1;
    };
    int64_t strides[3] = {};
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (!broadcast(input)) strides[input] = padded(inputs[input]->strides(), dim, dims, 0);
    }
    const bool repeats =
        args.summed == kNone ? strides[kX] == 0 || strides[kY] == 0 : broadcast(args.summed);

    const int last = args.dims - 1;
    bool merges = last >= 0 && args.repeats[last] == repeats;
    for (size_t input = 0; merges && input < inputs.size(); ++input) {
      merges = strides[input] == args.inputs[input].strides[last] * args.sizes[last];
    }
    if (merges) {
      args.sizes[last] *= size;
      continue;
    }
    if (args.dims == kMaxDims) return false;
    for (size_t input = 0; input < inputs.size(); ++input) {
      args.inputs[input].strides[args.dims] = strides[input];
    }
    args.repeats[args.dims] = repeats;
    args.sizes[args.dims++] = size;
  }
  args.dims = std::max(args.dims, 1);
  for (size_t input = 0; input < inputs.size(); ++input) {
    args.inputs[input].data = inputs[input]->const_data_ptr();
  }
  return true;
}

}  // namespace torch_ext::minmax
