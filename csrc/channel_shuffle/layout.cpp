#include "channel_shuffle/layout.h"

#include "channel_shuffle/kernels.h"
#include "core/allocate.h"
#include "core/launch.h"

namespace torch_ext::shuffle {
namespace {

using at::MemoryFormat;
using at::Tensor;
using Inputs = std::array<Tensor, 2>;

void make_dense(Tensor& tensor, MemoryFormat format) {
  tensor = allocate(tensor.sym_sizes(), tensor.options(), format).copy_(tensor);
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
    make_dense(tensor, format);
    return describe(tensor, format);
  }
  const int64_t bytes = tensor.element_size();
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.size(1), *row_stride * bytes,
          tensor.stride(1) * bytes, *plane_stride * bytes};
}

// Where planes are dense, moves them in the widest words that alignment allows.
void widen_words(CudaArgs& args) {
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

void fill_on_gpu(Inputs& inputs, int64_t groups, int64_t first_channel, MemoryFormat format,
                 at::TensorList outputs) {
  CudaArgs args{.word_bytes = static_cast<int>(inputs[0].element_size()), .groups = groups};
  Output* slot = args.outputs;
  for (const Tensor& output : outputs) {
    const int64_t width = output.size(1);
    args.rows = format == MemoryFormat::Contiguous ? output.size(0) : output.numel() / width;
    args.plane = output.numel() / width / args.rows;
    *slot++ = {static_cast<char*>(output.mutable_data_ptr()), first_channel, width};
    first_channel += width;
  }
  args.inputs[0] = describe(inputs[0], format);
  args.inputs[1] = describe(inputs[1], format);
  args.group_size = (args.inputs[0].channels + args.inputs[1].channels) / groups;
  widen_words(args);
  launch_cuda(inputs[0].device(), args);
}

void fill_on_cpu(Inputs& inputs, int64_t groups, int64_t first_channel, MemoryFormat format,
                 at::TensorList outputs) {
  CpuArgs args{.element_bytes = static_cast<int>(inputs[0].element_size()),
               .groups = groups,
               .first_channel = first_channel};
  c10::SmallVector<const Tensor*, 4> tensors;
  c10::SmallVector<int64_t*, 4> merged;
  const auto add_view = [&](View& view, const Tensor& tensor, const void* data) {
    view.data = static_cast<char*>(const_cast<void*>(data));
    view.channels = tensor.sizes()[1];
    tensors.push_back(&tensor);
    merged.push_back(view.strides);
  };
  for (const int part : {0, 1}) {
    const Tensor& input = inputs[part];
    if (input.defined() && input.numel() > 0)
      add_view(args.inputs[part], input, input.const_data_ptr());
    if (part < std::ssize(outputs))
      add_view(args.outputs[part], outputs[part], outputs[part].mutable_data_ptr());
  }
  args.group_size = (args.inputs[0].channels + args.inputs[1].channels) / groups;

  const at::IntArrayRef sizes = inputs[0].sizes();
  const DimMerger merger{args.dims, args.sizes, merged};
  const auto add_dim = [&](int64_t dim) {
    int64_t strides[4];
    for (size_t at = 0; at < tensors.size(); ++at) strides[at] = tensors[at]->strides()[dim];
    if (dim != 1) {
      return sizes[dim] == 1 || merger.add(sizes[dim], strides, args.channel_dim != args.dims - 1);
    }
    args.channel_dim = args.dims;
    return merger.add(args.outputs[0].channels + args.outputs[1].channels, strides, false);
  };
  args.channel_dim = -1;
  const bool channels_last = format != MemoryFormat::Contiguous;
  bool fits = !channels_last || add_dim(1);
  for (int64_t dim = std::ssize(sizes) - 1; fits && dim >= 0; --dim) {
    if (dim != 1 || !channels_last) fits = add_dim(dim);
  }
  if (fits) return launch_cpu(args);
  for (Tensor& input : inputs) {
    if (input.defined()) make_dense(input, format);
  }
  fill_on_cpu(inputs, groups, first_channel, format, outputs);
}

}  // namespace

void fill_outputs(Inputs inputs, int64_t groups, int64_t first_channel, MemoryFormat format,
                  at::TensorList outputs) {
  if (!outputs.empty() && outputs.back().numel() == 0)
    outputs = outputs.slice(0, outputs.size() - 1);
  if (!outputs.empty() && outputs.front().numel() == 0) outputs = outputs.slice(1);
  if (outputs.empty()) return;
  const auto fill = runs_cuda_kernels(inputs[0].device()) ? fill_on_gpu : fill_on_cpu;
  fill(inputs, groups, first_channel, format, outputs);
}

}  // namespace torch_ext::shuffle
