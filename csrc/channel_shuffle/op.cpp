#include "channel_shuffle/op.h"

#include <ATen/ops/allclose.h>
#include <torch/library.h>
#include <torch_ext/channel_shuffle.h>

#include "channel_shuffle/layout.h"
#include "core/allocate.h"

namespace torch_ext {
namespace shuffle {
namespace {

using at::MemoryFormat;
using at::Tensor;
using c10::SymInt;
using OptionalTensor = std::optional<Tensor>;

constexpr const char* kModule = "ChannelShuffle";

void check_dimensions(const char* op, const char* name, const Tensor& tensor) {
  TORCH_CHECK(tensor.layout() == at::kStrided, op, ": ", name,
              " must be a dense tensor, got layout ", tensor.layout());
  TORCH_CHECK(tensor.dim() >= 3, op, ": ", name,
              " must have 3 or more dimensions [batch, channels, ...], got shape ",
              tensor.sym_sizes());
}

void check_groups(const char* op, const SymInt& channels, const SymInt& groups) {
  TORCH_CHECK(groups > 0 && channels % groups == 0, op,
              ": groups must be a positive divisor of the ", channels, " channels, got ", groups);
}

// Returns whether x2 brings channels of its own.
bool check_inputs(const Tensor& x1, const OptionalTensor& x2, const SymInt& channels) {
  check_dimensions(kModule, "x1", x1);
  const SymInt width = x1.sym_size(1);
  if (!x2) {
    TORCH_CHECK(width == channels, kModule, ": x1 alone must have in_channels = ", channels,
                " channels, got ", width);
    return false;
  }
  check_dimensions(kModule, "x2", *x2);
  TORCH_CHECK(x2->device() == x1.device(), kModule, ": x2 must be on x1's device, ", x1.device(),
              ", got ", x2->device());
  TORCH_CHECK(
      x2->sym_size(0) == x1.sym_size(0) && x2->sym_sizes().slice(2) == x1.sym_sizes().slice(2),
      kModule, ": x2 must match x1's shape ", x1.sym_sizes(), " outside dimension 1, got ",
      x2->sym_sizes());
  if (width + x2->sym_size(1) == channels) return true;
  TORCH_CHECK(width == channels && x2->sym_size(1) == channels, kModule,
              ": x1 and x2 must have in_channels = ", channels, " channels together, got ", width,
              " and ", x2->sym_size(1));
  return false;
}

void check_same_data(const Tensor& x1, const Tensor& x2) {
  const bool aliased = x1.const_data_ptr() == x2.const_data_ptr() && x1.strides() == x2.strides();
  TORCH_CHECK(aliased || at::allclose(x1, x2, /*rtol=*/0, /*atol=*/0, /*equal_nan=*/true), kModule,
              ": x1 alone has in_channels = ", x1.size(1),
              " channels, so x2 must hold the same data, got other values. To shuffle both, set "
              "in_channels = ",
              2 * x1.size(1));
}

// Also the Meta kernel.
std::vector<Tensor> compute(const Tensor& x1, const OptionalTensor& x2, SymInt channels,
                            SymInt groups, SymInt split, std::array<bool, 2> wanted,
                            MemoryFormat format) {
  const bool joined = check_inputs(x1, x2, channels);
  check_groups(kModule, channels, groups);
  TORCH_CHECK(!x2 || x2->dtype() == x1.dtype(), "_shuffle: x2 must have x1's dtype, ", x1.dtype(),
              ", got ", x2->dtype());
  TORCH_CHECK(split >= 0 && split <= channels, "_shuffle: split must be in [0, ", channels,
              "], got ", split);

  std::vector<Tensor> outputs;
  outputs.reserve(2);
  c10::SymDimVector sizes(x1.sym_sizes());
  for (const int part : {0, 1}) {
    sizes[1] = part == 0 ? split : channels - split;
    if (wanted[part]) outputs.push_back(allocate(sizes, x1.options(), format));
  }
  if (x1.is_meta()) return outputs;
  if (x2 && !joined) check_same_data(x1, *x2);
  fill_outputs({x1, joined ? *x2 : Tensor()}, groups.expect_int(),
               wanted[0] ? 0 : split.expect_int(), format, outputs);
  return outputs;
}

std::vector<Tensor> concat_shuffle_parts(const Tensor& x1, const OptionalTensor& x2,
                                         int64_t channels, int64_t groups, bool split) {
  if (x2 && x2->dtype() != x1.dtype()) {  // promoted as by torch.cat
    const at::ScalarType dtype = c10::promoteTypes(x1.scalar_type(), x2->scalar_type());
    return concat_shuffle_parts(x1.to(dtype), x2->to(dtype), channels, groups, split);
  }
  check_dimensions(kModule, "x1", x1);
  check_groups(kModule, channels, groups);
  MemoryFormat format = x1.suggest_memory_format();
  if (format == MemoryFormat::Contiguous && x2) format = x2->suggest_memory_format();
  return call(x1, x2, channels, groups, split ? channels / groups : channels, {true, split},
              format);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("channel_shuffle(Tensor input, int groups) -> Tensor", channel_shuffle);
  library.def("concat_shuffle(Tensor x1, Tensor? x2, int in_channels, int groups) -> Tensor",
              concat_shuffle);
  library.def(
      "concat_shuffle_split(Tensor x1, Tensor? x2, int in_channels, int groups) -> (Tensor, "
      "Tensor)",
      concat_shuffle_split);
  library.def(
      "_shuffle(Tensor x1, Tensor? x2, SymInt channels, SymInt groups, SymInt split, "
      "bool[2] wanted, MemoryFormat format) -> Tensor[]");
  for (const auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA, c10::DispatchKey::Meta}) {
    library.impl("_shuffle", torch::dispatch(key, TORCH_FN(compute)));
  }
}

}  // namespace shuffle

at::Tensor channel_shuffle(const at::Tensor& input, int64_t groups) {
  shuffle::check_dimensions("channel_shuffle", "input", input);
  const c10::SymInt channels = input.sym_size(1);
  shuffle::check_groups("channel_shuffle", channels, groups);
  return shuffle::call(input, std::nullopt, channels, groups, channels, {true, false},
                       input.suggest_memory_format())[0];
}

at::Tensor concat_shuffle(const at::Tensor& x1, const std::optional<at::Tensor>& x2,
                          int64_t in_channels, int64_t groups) {
  return shuffle::concat_shuffle_parts(x1, x2, in_channels, groups, /*split=*/false)[0];
}

std::tuple<at::Tensor, at::Tensor> concat_shuffle_split(const at::Tensor& x1,
                                                        const std::optional<at::Tensor>& x2,
                                                        int64_t in_channels, int64_t groups) {
  auto parts = shuffle::concat_shuffle_parts(x1, x2, in_channels, groups, /*split=*/true);
  return {std::move(parts[0]), std::move(parts[1])};
}

}  // namespace torch_ext
