// Each thread gathers 16 bytes of an output and stores them at once. The pattern repeats with every
// tile of rows, so a thread works out its sources once and uses them on several tiles.
#include "channel_shuffle/cuda/tuning.h"
#include "channel_shuffle/kernels.h"
#include "core/cuda_helpers.h"
#include "core/divider.h"
#include "core/dtype.h"
#include "core/store_pack.h"

namespace torch_ext {
namespace shuffle {
namespace {

struct Launch {
  CudaArgs args;
  int64_t tile_rows;
  Divider packs_per_tile, plane, groups, channels[2];
};

// Fills the pack at word `at` of kTilesPerThread tiles from `first_row` on. `left` counts the
// output's words from the first of these packs to its end.
template <class Word, bool kChecksEnd>
__device__ __forceinline__ void move_packs(const Launch& launch, int part, int64_t first_row,
                                           int64_t at, Word* to, int64_t tile_words, int64_t left) {
  constexpr int kSize = Pack<Word>::kSize;
  const CudaArgs& args = launch.args;
  const Output& output = args.outputs[part];
  const auto source_at = [&](int64_t channel) {
    const auto [member, group] = launch.groups.divide(output.first_channel + channel);
    return group * args.group_size + member;
  };
  // The source of the next output channel, without a division.
  const auto next_source = [&](int64_t source) {
    const int64_t channels = args.inputs[0].channels + args.inputs[1].channels;
    source += args.group_size;
    return source < channels ? source : source - channels + 1;
  };
  auto [planes, word] = launch.plane.divide(at);
  auto [row, channel] = launch.channels[part].divide(planes);
  row += first_row;
  int64_t source = source_at(channel);
  const int64_t first_source = source_at(0);

  Pack<Word> packs[kTilesPerThread];
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const bool second = source >= args.inputs[0].channels;
    const int64_t input_channel = second ? source - args.inputs[0].channels : source;
    const Input& input = args.inputs[second];
    const char* from = input.data + row * input.row_stride + input_channel * input.channel_stride +
                       word * input.plane_stride;
    const int64_t step = launch.tile_rows * input.row_stride;
#pragma unroll
    for (int tile = 0; tile < kTilesPerThread; ++tile, from += step) {
      if (kChecksEnd && tile * tile_words + i >= left) break;
      packs[tile].values[i] = *reinterpret_cast<const Word*>(from);
    }
    const bool next_channel = ++word == args.plane;
    const bool next_row = next_channel && ++channel == output.channels;
    word = next_channel ? 0 : word;
    source = next_row ? first_source : next_channel ? next_source(source) : source;
    channel = next_row ? 0 : channel;
    row += next_row;
  }

#pragma unroll
  for (int tile = 0; tile < kTilesPerThread; ++tile, to += tile_words, left -= tile_words) {
    if (!kChecksEnd || left >= kSize) {
      store_pack(to, packs[tile]);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (i < left) to[i] = packs[tile].values[i];
      }
    }
  }
}

// threadIdx.y is the output. Both are made in one block, since they may read the same cache lines.
template <class Word>
__global__ void __launch_bounds__(kThreads) shuffle_kernel(const __grid_constant__ Launch launch) {
  constexpr int kSize = Pack<Word>::kSize;
  const int part = static_cast<int>(threadIdx.y);
  const Output& output = launch.args.outputs[part];
  const auto [band, pack] =
      launch.packs_per_tile.divide(int64_t{blockIdx.x} * blockDim.x + threadIdx.x);
  const int64_t row_words = output.channels * launch.args.plane;
  const int64_t tile_words = launch.tile_rows * row_words;
  const int64_t first_row = band * kTilesPerThread * launch.tile_rows;
  const int64_t at = pack * kSize;
  const int64_t left = (launch.args.rows - first_row) * row_words - at;
  if (at >= tile_words || left <= 0) return;
  Word* to = reinterpret_cast<Word*>(output.data) + first_row * row_words + at;
  if (left >= (kTilesPerThread - 1) * tile_words + kSize) {
    move_packs<Word, false>(launch, part, first_row, at, to, tile_words, left);
  } else {
    move_packs<Word, true>(launch, part, first_row, at, to, tile_words, left);
  }
}

void run(const CudaArgs& args, const CudaContext& context) {
  const int64_t plane_bytes = args.plane * args.word_bytes;
  const int64_t row_bytes[] = {args.outputs[0].channels * plane_bytes,
                               args.outputs[1].channels * plane_bytes};
  const int64_t widest = std::max(row_bytes[0], row_bytes[1]);
  int64_t tile_rows = 1;
  while (tile_rows * (row_bytes[0] | row_bytes[1]) % sizeof(Word128) != 0 ||
         tile_rows * widest < kMinTileBytes) {
    tile_rows *= 2;
  }
  const int64_t packs = ceil_div(std::min(tile_rows, args.rows) * widest, sizeof(Word128));
  const Launch launch{
      args,
      tile_rows,
      Divider(packs),
      Divider(args.plane),
      Divider(args.groups),
      {Divider(args.outputs[0].channels), Divider(std::max<int64_t>(args.outputs[1].channels, 1))}};
  const unsigned parts = args.outputs[1].channels > 0 ? 2 : 1;
  const dim3 block(kThreads / parts, parts);
  const int64_t bands = ceil_div(args.rows, tile_rows * kTilesPerThread);
  const auto start = [&]<class Word>(Word) {
    start_kernel(shuffle_kernel<Word>, ceil_div(bands * packs, block.x), block, context, launch);
  };
  if (args.word_bytes == sizeof(Word128)) return start(Word128{});
  dispatch_word(args.word_bytes, start);
}

}  // namespace
}  // namespace shuffle

template <>
void cuda_kernel(const shuffle::CudaArgs& args, const CudaContext& context) {
  shuffle::run(args, context);
}

}  // namespace torch_ext
