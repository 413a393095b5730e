// Which input channel each output channel comes from.
#pragma once

#include "channel_shuffle/kernels.h"

namespace torch_ext::shuffle {

// Output channel `member * groups + group` is channel `group * group_size + member` of the inputs.
template <class Args>
TE_HOST_DEVICE int64_t source_of(const Args& args, int64_t member, int64_t group) {
  return group * args.group_size + member;
}

// The source of the next output channel, without a division.
template <class Args>
TE_HOST_DEVICE int64_t next_source(const Args& args, int64_t source) {
  const int64_t channels = args.inputs[0].channels + args.inputs[1].channels;
  source += args.group_size;
  return source < channels ? source : source - channels + 1;
}

struct InputChannel {
  int input;
  int64_t channel;
};

template <class Args>
TE_HOST_DEVICE InputChannel locate(const Args& args, int64_t source) {
  const bool second = source >= args.inputs[0].channels;
  return {second, second ? source - args.inputs[0].channels : source};
}

}  // namespace torch_ext::shuffle
