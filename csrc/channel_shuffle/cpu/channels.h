// Shuffles the channels of one tile. They are a matrix of [groups, members] in the inputs, and its
// transpose in the outputs.
#pragma once

#include <algorithm>
#include <array>

#include "channel_shuffle/kernels.h"
#include "cpu/copy.h"
#include "cpu/interleave.h"

namespace torch_ext::shuffle::inline CPU_CAPABILITY {

using namespace cpu;

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Span operator&(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// Calls body(rows, columns) for the up to three rectangles that make a span of a row-major grid.
template <class Body>
void for_each_rectangle(Span span, int64_t width, const Body& body) {
  while (span.size() > 0) {
    const int64_t row = span.begin / width;
    const int64_t column = span.begin % width;
    const int64_t rows = column == 0 ? std::max<int64_t>(span.size() / width, 1) : 1;
    const int64_t columns = std::min(width - column, span.size());
    body(Span{row, row + rows}, Span{column, column + columns});
    span.begin += rows * columns;
  }
}

struct Job {
  Span channels;  // of the outputs, to be filled
  bool streams;
};

// Fills those of the job's channels that belong to the given groups and members. Each tensor holds
// a few rectangles of the matrix, and where an input's meets an output's, that is one strided copy.
inline void copy_channels(const CpuArgs& args, const Job& job, Span of_groups, Span of_members) {
  const int channel_dim = args.channel_dim;
  int64_t output_start = args.first_channel;
  for (const View& output : args.outputs) {
    const Span made = Span{output_start, output_start + output.channels} & job.channels;
    for_each_rectangle(made, args.groups, [&](Span members_out, Span groups_out) {
      int64_t input_start = 0;
      for (const View& input : args.inputs) {
        const Span held{input_start, input_start + input.channels};
        for_each_rectangle(held, args.group_size, [&](Span groups_in, Span members_in) {
          const Span groups = groups_in & groups_out & of_groups;
          const Span members = members_in & members_out & of_members;
          if (groups.size() <= 0 || members.size() <= 0) return;
          LoopNest loops;
          for (int dim = 0; dim < kDims; ++dim) {
            const int64_t to = output.strides[dim];
            const int64_t from = input.strides[dim];
            if (dim == channel_dim) {
              loops.add({groups.size(), to, from * args.group_size});
              loops.add({members.size(), to * args.groups, from});
            } else {
              loops.add({args.sizes[dim], to, from});
            }
          }
          const auto address = [&](const View& view, int64_t channel) {
            return view.data + channel * view.strides[channel_dim] * args.element_bytes;
          };
          copy(loops, args.element_bytes,
               address(output, members.begin * args.groups + groups.begin - output_start),
               address(input, groups.begin * args.group_size + members.begin - input_start),
               job.streams);
        });
        input_start += input.channels;
      }
    });
    output_start += output.channels;
  }
}

// Two tensors that are joined along their channels, of which the first has number `start`.
struct Joined {
  const View* views;
  int64_t start;

  // The tensor that holds a channel, and the channel's place there. Null if neither does.
  std::pair<const View*, int64_t> find(int64_t channel) const {
    channel -= start;
    for (const View* view = views; channel >= 0 && view != views + 2; channel -= view++->channels) {
      if (channel < view->channels) return {view, channel};
    }
    return {nullptr, 0};
  }

  std::array<int64_t, 3> bounds() const {
    return {start, start + views[0].channels, start + views[0].channels + views[1].channels};
  }
};

// For channels_last. Each pixel's matrix has a short side, usually the groups, so transposing it is
// an interleaving of that many fields. Along the long side, a field or the records may pass from
// one tensor to the next. Each stretch between such places is one call of the kernel.
inline void interleave_channels(const CpuArgs& args, const Job& job) {
  const bool deinterleaves = args.group_size < args.groups;
  const auto [count, length] = std::minmax(args.groups, args.group_size);
  const Joined inputs{args.inputs, 0};
  const Joined outputs{args.outputs, args.first_channel};
  const Joined& records = deinterleaves ? inputs : outputs;
  const Joined& fields = deinterleaves ? outputs : inputs;

  // False if there is no kernel for the stretch, or its records lie in two tensors.
  const auto try_to_interleave = [&](Span stretch) {
    const InterleaveKernel kernel =
        find_interleave_kernel(deinterleaves, count, stretch.size(), args.element_bytes);
    const View* view = records.find(stretch.begin * count).first;
    if (kernel == nullptr || view == nullptr ||
        view != records.find(stretch.end * count - 1).first) {
      return false;
    }
    std::pair<const View*, int64_t> places[1 + kMaxFields] = {records.find(stretch.begin * count)};
    for (int field = 0; field < count; ++field) {
      places[1 + field] = fields.find(field * length + stretch.begin);
    }
    for (int64_t sample = 0; sample < args.sizes[2]; ++sample) {
      Interleaving interleaving{args.sizes[1], stretch.size()};
      for (int at = 0; at <= count; ++at) {
        const auto [tensor, channel] = places[at];
        if (tensor == nullptr) continue;
        (at == 0 ? interleaving.records : interleaving.fields[at - 1]) = {
            tensor->data + (sample * tensor->strides[2] + channel) * args.element_bytes,
            tensor->strides[1] * args.element_bytes};
      }
      kernel(interleaving);
    }
    return true;
  };

  for (Span stretch{0, 0}; stretch.end < length;) {
    stretch = {stretch.end, length};
    const auto cut_at = [&](int64_t place) {
      if (place > stretch.begin) stretch.end = std::min(stretch.end, place);
    };
    for (const int64_t bound : fields.bounds()) cut_at(bound % length);
    for (const int64_t bound : records.bounds()) {
      cut_at(bound / count);
      cut_at(ceil_div(bound, count));
    }
    if (try_to_interleave(stretch)) continue;
    const Span all{0, count};
    copy_channels(args, job, deinterleaves ? stretch : all, deinterleaves ? all : stretch);
  }
}

// In channels_last, the inputs' channels must be dense, and the job must cover all channels.
inline void shuffle_channels(const CpuArgs& args, const Job& job) {
  if (args.channel_dim == 0) return interleave_channels(args, job);
  copy_channels(args, job, {0, args.groups}, {0, args.group_size});
}

}  // namespace torch_ext::shuffle::inline CPU_CAPABILITY
