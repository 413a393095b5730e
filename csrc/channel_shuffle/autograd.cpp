#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "channel_shuffle/op.h"
#include "core/needs_autograd.h"

namespace torch_ext::shuffle {
namespace {

using at::Tensor;
using c10::SymInt;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// A shuffle in g groups is undone by a shuffle in channels / g groups. So the gradient is the same
// op on the outputs' gradients, cut where the inputs were joined.
struct ChannelShuffle : torch::autograd::Function<ChannelShuffle> {
  static constexpr bool is_traceable = true;

  static variable_list forward(AutogradContext* context, const Tensor& x1,
                               const std::optional<Tensor>& x2, const SymInt& channels,
                               const SymInt& groups, const SymInt& split,
                               std::array<bool, 2> wanted, at::MemoryFormat format) {
    context->set_materialize_grads(false);
    const at::AutoDispatchBelowADInplaceOrView guard;
    variable_list outputs = call(x1, x2, channels, groups, split, wanted, format);
    const bool joined = x2 && x1.sym_size(1) + x2->sym_size(1) == channels;
    context->saved_data["settings"] =
        std::tuple(channels, groups, split, x1.sym_size(1), wanted[0], joined, format);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto [channels, groups, split, x1_channels, has_first_part, joined, format] =
        context->saved_data["settings"]
            .to<std::tuple<SymInt, SymInt, SymInt, SymInt, bool, bool, at::MemoryFormat>>();
    variable_list input_grads(7);
    const Tensor& present = grads.front().defined() ? grads.front() : grads.back();
    if (!present.defined()) return input_grads;

    // An absent part's zeros take no memory.
    const auto zeros = [&](const SymInt& width) {
      c10::SymDimVector sizes(present.sym_sizes());
      sizes[1] = width;
      return present.new_zeros({}).expand_symint(sizes);
    };
    const bool has_second_part = grads.size() == 2 || !has_first_part;
    const Tensor first = has_first_part && grads[0].defined() ? grads[0] : zeros(split);
    std::optional<Tensor> second;
    if (split != channels) {
      second = has_second_part && grads.back().defined() ? grads.back() : zeros(channels - split);
    }

    const std::array wanted{context->needs_input_grad(0), joined && context->needs_input_grad(1)};
    variable_list parts =
        call(first, second, channels, (channels / groups).max(1), x1_channels, wanted, format);
    if (wanted[0]) input_grads[0] = std::move(parts.front());
    if (wanted[1]) input_grads[1] = std::move(parts.back());
    return input_grads;
  }
};

variable_list shuffle_with_autograd(const Tensor& x1, const std::optional<Tensor>& x2,
                                    SymInt channels, SymInt groups, SymInt split,
                                    std::array<bool, 2> wanted, at::MemoryFormat format) {
  return with_autograd<ChannelShuffle, call>("channel_shuffle", x1, x2, channels, groups, split,
                                             wanted, format);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  library.impl("_shuffle", TORCH_FN(shuffle_with_autograd));
}

}  // namespace torch_ext::shuffle
