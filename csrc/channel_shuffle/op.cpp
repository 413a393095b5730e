#include "channel_shuffle/op.h"

#include <ATen/ops/allclose.h>
#include <torch/library.h>
#include <torch_ext/channel_shuffle.h>

#include "channel_shuffle/kernels.h"
#include "core/allocate.h"
#include "core/dispatcher.h"
#include "core/launch.h"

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

// The stride of dimensions [begin, end), leaving out the channels, if they can be walked as one.
std::optional<int64_t> merged_stride(const Tensor& tensor, int64_t begin, int64_t end) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  int64_t stride = 0;
  int64_t count = 1;
  for (int64_t dim = end - 1; dim >= begin; --dim) {
    if (dim == 1 || sizes[dim] == 1) continue;
    if (count == 1) stride = strides[dim];
    if (strides[dim] != stride * count) return std::nullopt;
    count *= sizes[dim];
  }
  return stride;
}

// A tensor whose strides fit no Input, such as a crop, is replaced by a copy.
Input describe(Tensor& tensor, MemoryFormat format) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  const int64_t plane_dim = format == MemoryFormat::Contiguous ? 2 : tensor.dim();
  const std::optional<int64_t> row_stride = merged_stride(tensor, 0, plane_dim);
  const std::optional<int64_t> plane_stride = merged_stride(tensor, plane_dim, tensor.dim());
  if (!row_stride || !plane_stride) {
    tensor = allocate(tensor.sym_sizes(), tensor.options(), format).copy_(tensor);
    return describe(tensor, format);
  }
  const int64_t bytes = tensor.element_size();
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.size(1), *row_stride * bytes,
          tensor.stride(1) * bytes, *plane_stride * bytes};
}

// Where planes are dense, moves them in the widest words that alignment allows.
void widen_words(Args& args) {
  uint64_t multiples = sizeof(Word128) | args.plane * args.word_bytes;
  for (const Input& input : args.inputs) {
    if (input.channels > 0 && input.plane_stride != args.word_bytes) return;
    multiples |= reinterpret_cast<uintptr_t>(input.data) | input.row_stride | input.channel_stride;
  }
  const int bytes = static_cast<int>(multiples & -multiples);
  args.plane = args.plane * args.word_bytes / bytes;
  args.word_bytes = bytes;
  for (Input& input : args.inputs) input.plane_stride = bytes;
}

void run(Tensor x1, Tensor x2, int64_t groups, int64_t first_channel, MemoryFormat format,
         const std::vector<Tensor>& outputs) {
  Args args{.word_bytes = static_cast<int>(x1.element_size()), .groups = groups};
  Output* slot = args.outputs;
  for (const Tensor& output : outputs) {
    if (output.numel() == 0) continue;
    const int64_t width = output.size(1);
    args.rows = format == MemoryFormat::Contiguous ? output.size(0) : output.numel() / width;
    args.plane = output.numel() / width / args.rows;
    *slot++ = {static_cast<char*>(output.mutable_data_ptr()), first_channel, width};
    first_channel += width;
  }
  if (args.rows == 0) return;
  args.inputs[0] = describe(x1, format);
  args.inputs[1] = describe(x2, format);
  args.group_size = (args.inputs[0].channels + args.inputs[1].channels) / groups;
  widen_words(args);
  launch(x1.device(), args);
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
  run(x1, joined ? *x2 : Tensor(), groups.expect_int(), wanted[0] ? 0 : split.expect_int(), format,
      outputs);
  return outputs;
}

Tensor channel_shuffle(const Tensor& input, int64_t groups) {
  check_dimensions("channel_shuffle", "input", input);
  const SymInt channels = input.sym_size(1);
  check_groups("channel_shuffle", channels, groups);
  return call(input, std::nullopt, channels, groups, channels, {true, false},
              input.suggest_memory_format())[0];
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

Tensor concat_shuffle(const Tensor& x1, const OptionalTensor& x2, int64_t channels,
                      int64_t groups) {
  return concat_shuffle_parts(x1, x2, channels, groups, /*split=*/false)[0];
}

std::tuple<Tensor, Tensor> concat_shuffle_split(const Tensor& x1, const OptionalTensor& x2,
                                                int64_t channels, int64_t groups) {
  std::vector<Tensor> parts = concat_shuffle_parts(x1, x2, channels, groups, /*split=*/true);
  return {std::move(parts[0]), std::move(parts[1])};
}

}  // namespace

std::vector<Tensor> call(const Tensor& x1, const OptionalTensor& x2, SymInt channels, SymInt groups,
                         SymInt split, std::array<bool, 2> wanted, MemoryFormat format) {
  static const auto op = find_op<decltype(call)>("torch_ext::_shuffle");
  return op.call(x1, x2, std::move(channels), std::move(groups), std::move(split), wanted, format);
}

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
  static const auto op = find_op<decltype(channel_shuffle)>("torch_ext::channel_shuffle");
  return op.call(input, groups);
}

at::Tensor concat_shuffle(const at::Tensor& x1, const std::optional<at::Tensor>& x2,
                          int64_t in_channels, int64_t groups) {
  static const auto op = find_op<decltype(concat_shuffle)>("torch_ext::concat_shuffle");
  return op.call(x1, x2, in_channels, groups);
}

std::tuple<at::Tensor, at::Tensor> concat_shuffle_split(const at::Tensor& x1,
                                                        const std::optional<at::Tensor>& x2,
                                                        int64_t in_channels, int64_t groups) {
  static const auto op = find_op<decltype(concat_shuffle_split)>("torch_ext::concat_shuffle_split");
  return op.call(x1, x2, in_channels, groups);
}

}  // namespace torch_ext
