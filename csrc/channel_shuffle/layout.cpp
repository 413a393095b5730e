#include "channel_shuffle/layout.h"

#include <ATen/TensorUtils.h>
#include <c10/util/accumulate.h>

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

int64_t pixels_of(const Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(2));
}

// The strides between samples, channels and pixels. A tensor whose pixels have no single stride,
// such as a crop, is replaced by a copy.
std::array<int64_t, 3> strides_of(Tensor& tensor, MemoryFormat format) {
  const at::DimVector sizes{tensor.size(0), tensor.size(1), pixels_of(tensor)};
  if (const auto strides = at::detail::computeStride(tensor.sizes(), tensor.strides(), sizes)) {
    return {(*strides)[0], (*strides)[1], (*strides)[2]};
  }
  make_dense(tensor, format);
  return strides_of(tensor, format);
}

Input describe(Tensor& tensor, MemoryFormat format) {
  if (!tensor.defined() || tensor.numel() == 0) return {};
  auto [row, channel, plane] = strides_of(tensor, format);
  if (format != MemoryFormat::Contiguous) {  // where the pixels of all samples are the rows
    const int64_t pixels = pixels_of(tensor);
    if (pixels > 1 && tensor.size(0) > 1 && row != pixels * plane) {
      make_dense(tensor, format);
      return describe(tensor, format);
    }
    if (pixels > 1) row = plane;
    plane = 0;
  }
  const int64_t bytes = tensor.element_size();
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.size(1), row * bytes,
          channel * bytes, plane * bytes};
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
  const int64_t pixels = pixels_of(inputs[0]);
  // Where each dimension comes in CpuArgs' order. A lone pixel would make a short inner loop.
  const int channel_dim = format == MemoryFormat::Contiguous && pixels > 1 ? 1 : 0;
  const int sample_dim = pixels > 1 ? 2 : 1;
  const int pixel_dim = pixels > 1 ? 1 - channel_dim : 2;
  CpuArgs args{.element_bytes = static_cast<int>(inputs[0].element_size()),
               .groups = groups,
               .first_channel = first_channel,
               .channel_dim = channel_dim};
  const auto in_order = [&](const std::array<int64_t, 3>& values, int64_t* ordered) {
    ordered[sample_dim] = values[0];
    ordered[channel_dim] = values[1];
    ordered[pixel_dim] = values[2];
  };
  const auto view_of = [&](Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) return View{};
    View view{.channels = tensor.size(1)};
    in_order(strides_of(tensor, format), view.strides);
    view.data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
    return view;
  };
  std::ranges::transform(inputs, args.inputs, view_of);
  std::ranges::transform(outputs, args.outputs, [&](Tensor output) { return view_of(output); });
  in_order({inputs[0].size(0), args.outputs[0].channels + args.outputs[1].channels, pixels},
           args.sizes);
  args.group_size = (args.inputs[0].channels + args.inputs[1].channels) / groups;
  launch_cpu(args);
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
