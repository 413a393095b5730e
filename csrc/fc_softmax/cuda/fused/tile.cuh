// What a main loop and its epilogues have in common: the work items, and the layout of a tile in
// registers.
//
// A warp has 16 rows of a tile, one per held vector. In wgmma's accumulator, a thread has
//   entry 4 j + 2 h + i  at  row lane / 4 + 8 h,  column 8 j + 2 (lane % 4) + i.
// So a thread has two rows, h = 0 and 1, which the code calls halves, and shares them with a quad
// of four lanes. Pairs of entries, in order, make up an A operand.
#pragma once

#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/fused/kernels.h"
#include "fc_softmax/cuda/fused/ptx.cuh"

namespace torch_ext::fc_softmax::fused {

constexpr int kConsumerWarps = 8;
constexpr int kPanelFeatures = 64;  // a panel in shared memory is 128 vectors x 64 features
constexpr int kPanelBytes = kTile * kPanelFeatures * 2;
constexpr int kEntries = 64;  // of a tile, per thread
constexpr float kLog2E = 1.44269504088896F;

// Each streamed vector comes with auxiliary data: an addend and a 32-bit extra.
//
// The addend, such as a bias, belongs to every dot product in the vector's column of the tile.
// Reading it from shared memory in the epilogue would take as long as the exponentials, so one more
// MMA adds it: B holds it as a sum of three 16-bit terms, and A is ones.
//
// A block's 128 addends, of 16 bytes each, are followed by its 128 extras. These have rarer uses,
// and lie in the order in which for_each_extra() reads them.
constexpr int kExtrasAt = kTile * 16;
constexpr int kTileAuxBytes = kTile * kAuxBytes;

template <class T>
TE_PTX void write_aux(char* aux, int64_t index, float addend, int extra) {
  // An infinite addend would give NaN where the MMA multiplies it by the zeros of A.
  const float limit = std::is_same_v<T, c10::Half> ? 65504.F : 1e38F;
  float rest = fabsf(addend) > limit ? copysignf(limit, addend) : addend;
  Pack<T> terms{};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    terms.values[i] = rest;
    rest -= terms.values[i];
  }
  char* tile_aux = aux + index / kTile * kTileAuxBytes;
  const int column = index % kTile;
  reinterpret_cast<Pack<T>*>(tile_aux)[column] = terms;
  reinterpret_cast<int*>(
      tile_aux +
      kExtrasAt)[column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2] = extra;
}

// A block of held vectors, and the tiles [begin, end) that make up one of its splits.
struct WorkItem {
  int block;
  int split;
  int begin;
  int end;
};

// What a kernel holds, what it streams, and where its tiles go if it stores them.
struct Stream {
  const char* streamed;
  int64_t streamed_count;
  const char* aux;       // of the streamed vectors
  const uint32_t* held;  // two 16-bit features at a time
  int64_t held_count;
  uint16_t* out;  // its rows are padded to whole tiles
  int64_t out_stride;
  int features;
  int blocks;
  int tile_count;
  int splits;
  const int* block_flags;

  TE_HOST_DEVICE int item_count() const { return blocks * splits; }

  TE_PTX WorkItem item(int index) const {
    const int split = index / blocks;
    const int share = tile_count / splits;
    const int longer = tile_count % splits;
    return {index % blocks, split, split * share + min(split, longer),
            (split + 1) * share + min(split + 1, longer)};
  }

  TE_PTX bool skips(const WorkItem& item) const {
    return block_flags != nullptr && block_flags[item.block] == 0;
  }
};

// The kernels are persistent: each thread block loops over work items.
template <class Body>
TE_PTX void for_each_item(const Stream& stream, const Body& body) {
  for (int index = blockIdx.x; index < stream.item_count(); index += gridDim.x) {
    const WorkItem item = stream.item(index);
    if (!stream.skips(item)) body(item);
  }
}

// A thread's registers. A main loop, such as sm90::Worker, adds:
//
//   run(params, work)
//       A kernel's whole body. Calls work(worker, item) with the item's vectors held.
//   aux()
//       The address of the current tile's auxiliary data.
//   mainloop(item, epilogue)
//       For each of the item's tiles: the GEMM into `tile`, then epilogue(tile index).
//   store_tile(params, item, tile index)
//       For that epilogue: rounds `tile`, and sends it to Stream::out.
//   mainloop_and_sum(item, sums, inspect, rescale, weigh)
//       With a second GEMM, as in attention: inspect(tile index) and then weigh() leave weights in
//       `tile`, and `sums` += weights x streamed vectors. rescale() may change the sums so far. It
//       comes after inspect(), and either before or after weigh().
template <class T, int kPanels>
struct Tile {
  using Element = T;
  static constexpr int kSums = kPanels * kPanelFeatures / 2;

  TE_PTX static int quad_lane() { return threadIdx.x % 4; }
  TE_PTX static int warp() { return threadIdx.x / kWarpSize % kConsumerWarps; }

  // The held vector behind this thread's entries of half h.
  TE_PTX static int64_t held_index(const WorkItem& item, int half) {
    return int64_t{item.block} * kTile + warp() * 16 + threadIdx.x % kWarpSize / 4 + 8 * half;
  }

  // Loads the item's held vectors as A fragments, with zeros past the edges.
  TE_PTX void hold(const Stream& stream, const WorkItem& item) {
    const int pairs = stream.features / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = held_index(item, half);
      const uint32_t* vector = stream.held + index * pairs + quad_lane();
      const int present = index < stream.held_count ? pairs : 0;
#pragma unroll
      for (int j = 0; j < 8 * kPanels; ++j) {
        held[j / 2][2 * (j % 2) + half] = 4 * j < present ? __ldg(vector + 4 * j) : 0;
      }
    }
  }

  // Calls body(entry, half, the extra of the entry's column).
  template <class Body>
  TE_PTX void for_each_extra(uint32_t aux, const Body& body) {
#pragma unroll
    for (int step = 0; step < kEntries / 8; ++step) {
      const int4 four = load_shared(aux + kExtrasAt + 64 * step + 16 * quad_lane());
      const int extras[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) body(tile[8 * step + i], i / 2 % 2, extras[i / 4 * 2 + i % 2]);
    }
  }

  // Sixteen columns of `tile`, as an A fragment.
  TE_PTX void pack(int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = pack_pair<T>(tile[8 * step + 2 * i], tile[8 * step + 2 * i + 1]);
    }
  }

  uint32_t held[4 * kPanels][4];
  float tile[kEntries];
};

TE_PTX float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

TE_PTX float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmaxf(value, __shfl_xor_sync(kAllLanes, value, 2));
}

}  // namespace torch_ext::fc_softmax::fused
