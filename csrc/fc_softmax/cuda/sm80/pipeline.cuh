// The main loops on mma.sync, for Ampere and later. Eight warps hold 16 vectors each. Together they
// copy the streamed vectors by cp.async into a ring of stages in shared memory, a few stages ahead
// of their GEMMs, and they meet at one barrier for each stage.
//
// A panel's rows have 128 bytes. Chunk c of row r lies at place c ^ (r % 8), so that the eight rows
// of an ldmatrix fall into different banks.
#pragma once

#include "core/store_pack.h"
#include "fc_softmax/cuda/fused/tile.cuh"
#include "fc_softmax/cuda/sm80/ptx.cuh"
#include "fc_softmax/cuda/sm80/tuning.h"

namespace torch_ext::fc_softmax::fused::sm80 {

constexpr int kChunk = 16;  // the bytes of a cp.async, and of a row of ldmatrix
constexpr int kRowBytes = kPanelFeatures * 2;
constexpr int kRowChunks = kRowBytes / kChunk;
constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
constexpr int kStoreBufferBytes = 16 * kRowBytes;  // 64 columns of a warp's rows, on their way out

TE_PTX uint32_t swizzle(int row, int chunk) {
  return row * kRowBytes + (chunk ^ row % 8) * kChunk;
}

// The layout of shared memory, and one thread's place in the ring, both as a reader and as a
// loader. A stage has kStagePanels of a tile's kPanels panels.
template <int kPanels, int kStagePanels, bool kStoresTiles>
class Ring {
 public:
  static constexpr int kStages = kRingPanels / kStagePanels;
  static constexpr int kSteps = kPanels / kStagePanels;  // stages per tile
  static constexpr int kAhead = kStages - 1;
  static constexpr int kAuxSlots = ceil_div(kAhead, kSteps) + 1;
  static constexpr int kStoreBuffersAt = kRingPanels * kPanelBytes;
  static constexpr int kAuxAt =
      kStoreBuffersAt + (kStoresTiles ? kConsumerWarps * kStoreBufferBytes : 0);
  static constexpr int kBytes = kAuxAt + kAuxSlots * kTileAuxBytes + kRowBytes;
  static_assert(kBytes <= kMaxSharedBytes);

  TE_PTX explicit Ring(const Stream& stream)
      : stream_(stream), base_(round_up(dynamic_shared_address(), kRowBytes)) {
#pragma unroll
    for (int stage = 0; stage < kAhead; ++stage) {
      if (stage % kSteps == 0) start_next_tile();
      load(stage, stage % kSteps);
    }
  }

  // Waits for this step of the current tile, and returns the address of its panels.
  TE_PTX uint32_t acquire(int step) {
    if ((step + kAhead) % kSteps == 0) start_next_tile();
    cp_async_wait<kAhead - 1>();
    __syncthreads();
    return address_of(stage_);
  }

  // Follows each acquire(), and loads the stage before it again. It has no branches, so that the
  // assembler can spread it among the MMAs.
  TE_PTX void refill(int step) {
    load((stage_ + kAhead) % kStages, (step + kAhead) % kSteps);
    stage_ = (stage_ + 1) % kStages;
  }

  TE_PTX uint32_t aux() const { return aux_at(aux_slot_); }
  TE_PTX void next_aux() { aux_slot_ = after(aux_slot_); }
  TE_PTX uint32_t store_buffer(int warp) const {
    return base_ + kStoreBuffersAt + warp * kStoreBufferBytes;
  }

 private:
  TE_PTX uint32_t address_of(int stage) const { return base_ + stage * kStagePanels * kPanelBytes; }
  TE_PTX uint32_t aux_at(int slot) const { return base_ + kAuxAt + slot * kTileAuxBytes; }
  TE_PTX static int after(int aux_slot) { return aux_slot + 1 < kAuxSlots ? aux_slot + 1 : 0; }

  TE_PTX void load(int stage, int step) {
    load_panels(address_of(stage), step * kStagePanels);
    if (step == 0) load_aux();
    cp_async_commit();
  }

  TE_PTX void start_next_tile() {
    if (++loading_.tile < loading_.end) return;
    loading_.tile = stream_.tile_count;  // if no item is left: past the edge, where all is zero
    for (; loading_.next_item < stream_.item_count(); loading_.next_item += gridDim.x) {
      const WorkItem item = stream_.item(loading_.next_item);
      if (stream_.skips(item)) continue;
      loading_.tile = item.begin;
      loading_.end = item.end;
      loading_.next_item += gridDim.x;
      const int64_t first = int64_t{item.block} * kTile * stream_.features;
      const int64_t at = first + threadIdx.x * kPanelFeatures;
      if (at < stream_.held_count * stream_.features) prefetch(stream_.held + at / 2);
      return;
    }
  }

  TE_PTX void load_panels(uint32_t to, int first_panel) const {
    constexpr int kRowsAtOnce = kConsumerThreads / kRowChunks;
    const int row = threadIdx.x / kRowChunks;
    const int chunk = threadIdx.x % kRowChunks;
    const int64_t first = int64_t{loading_.tile} * kTile;
    const int rows = min(stream_.streamed_count - first, kTile);
    const int row_bytes = stream_.features * 2;
    const char* from = stream_.streamed + (first + row) * row_bytes + chunk * kChunk;
#pragma unroll
    for (int panel = 0; panel < kStagePanels; ++panel) {
      const int byte = (first_panel + panel) * kRowBytes;
#pragma unroll
      for (int down = 0; down < kTile; down += kRowsAtOnce) {
        cp_async(to + panel * kPanelBytes + swizzle(row, chunk) + down * kRowBytes,
                 from + down * row_bytes + byte,
                 row + down < rows && byte + chunk * kChunk < row_bytes);
      }
    }
  }

  TE_PTX void load_aux() {
    const int byte = threadIdx.x * kChunk;
    if (byte < kTileAuxBytes) {
      cp_async(aux_at(loading_.aux_slot) + byte,
               stream_.aux + int64_t{loading_.tile} * kTileAuxBytes + byte,
               loading_.tile < loading_.end);
    }
    loading_.aux_slot = after(loading_.aux_slot);
  }

  const Stream& stream_;
  uint32_t base_;
  unsigned stage_ = 0;
  int aux_slot_ = 0;
  struct {
    int next_item = blockIdx.x;
    int tile = 0;
    int end = 0;
    int aux_slot = 0;
  } loading_;
};

// See Tile for what the methods do.
template <class T, int kPanels, bool kStoresTiles>
class Worker : public Tile<T, kPanels> {
 public:
  using Base = Tile<T, kPanels>;
  using Base::held, Base::kSums, Base::tile;
  // The second GEMM reads a whole tile again.
  static constexpr int kStagePanels = kStoresTiles ? kStoreStagePanels : kPanels;
  using Stages = Ring<kPanels, kStagePanels, kStoresTiles>;
  using Params = Stream;
  static constexpr int kThreads = kConsumerThreads;
  static constexpr int kSharedBytes = Stages::kBytes;

  template <class Work>
  TE_PTX static void run(const Stream& stream, const Work& work) {
#ifdef TE_HAS_MMA_SYNC
    Worker worker(stream);
    for_each_item(stream, [&](const WorkItem& item) {
      worker.hold(stream, item);
      work(worker, item);
    });
    cp_async_wait<0>();
#else
    __trap();
#endif
  }

  TE_PTX uint32_t aux() const { return ring_.aux(); }

  template <class Epilogue>
  TE_PTX void mainloop(const WorkItem& item, const Epilogue& epilogue) {
    for (int index = item.begin; index < item.end; ++index) {
#pragma unroll
      for (int step = 0; step < Stages::kSteps; ++step) add_dots(step, ring_.acquire(step));
      epilogue(index);
      ring_.next_aux();
    }
  }

  // No branch lies between weigh() and the second GEMM, so the assembler can interleave them.
  template <class Inspect, class Rescale, class Weigh>
  TE_PTX void mainloop_and_sum(const WorkItem& item, float (&sums)[kSums], const Inspect& inspect,
                               const Rescale& rescale, const Weigh& weigh) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    for (int index = item.begin; index < item.end; ++index) {
      const uint32_t panels = ring_.acquire(0);
      add_dots(0, panels);
      inspect(index);
      rescale();
      weigh();
      add_sums(sums, panels);
      ring_.next_aux();
    }
  }

  // By way of shared memory, so that a lane stores 16 bytes, and eight lanes a row's 128.
  TE_PTX void store_tile(const Stream& stream, const WorkItem& item, int index) const {
    const uint32_t buffer = ring_.store_buffer(Base::warp());
    const int64_t row = int64_t{item.block} * kTile + Base::warp() * 16 + lane() / kRowChunks;
    const int chunk = lane() % kRowChunks;
    uint16_t* out = stream.out + row * stream.out_stride + int64_t{index} * kTile + 8 * chunk;
#pragma unroll
    for (int part = 0; part < kTile / kPanelFeatures; ++part) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        uint32_t fragment[4];
        this->pack(4 * part + step, fragment);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t at = swizzle(lane() / 4, 2 * step + i / 2) + i % 2 * 8 * kRowBytes;
          store_shared(buffer + at + 4 * Base::quad_lane(), fragment[i]);
        }
      }
      __syncwarp();
      int4 chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chunks[i] = load_shared(buffer + swizzle(4 * i + lane() / kRowChunks, chunk));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (row + 4 * i >= stream.held_count) continue;
        store_pack(out + 4 * i * stream.out_stride + part * kPanelFeatures,
                   std::bit_cast<Pack<uint16_t>>(chunks[i]));
      }
    }
  }

 private:
  TE_PTX explicit Worker(const Stream& stream) : ring_(stream) {}

  TE_PTX static int lane() { return threadIdx.x % kWarpSize; }

  // The share of one stage in the tile's dot products, 32 columns at a time. The first stage starts
  // them from the addends.
  TE_PTX void add_dots(int stage_step, uint32_t panels) {
    // An ldmatrix brings 16 features of 16 vectors.
    const uint32_t first = panels + swizzle(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
#pragma unroll
    for (int column = 0; column < kTile; column += 32) {
      float* dots = tile + column / 2;
      uint32_t b[4];
      if (stage_step == 0) {
        ldmatrix<false>(b, aux() + (column + lane()) * kChunk);
#pragma unroll
        for (int j = 0; j < 4; ++j) mma_k8<T>(dots + 4 * j, pack_pair<T>(1, 1), b[j]);
      }
#pragma unroll
      for (int step = 0; step < 4 * kStagePanels; ++step) {
        const uint32_t at = (first ^ step % 4 * 2 * kChunk) + step / 4 * kPanelBytes;
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          ldmatrix<false>(b, at + (column + 16 * j) * kRowBytes);
          mma<T>(dots + 8 * j, held[4 * kStagePanels * stage_step + step], b);
          mma<T>(dots + 8 * j + 4, held[4 * kStagePanels * stage_step + step], b + 2);
        }
      }
      if (column == 0) ring_.refill(stage_step);
    }
  }

  TE_PTX void add_sums(float (&sums)[kSums], uint32_t panels) const {
    const uint32_t first = panels + swizzle(lane() % 16, lane() / 16);
#pragma unroll
    for (int step = 0; step < kEntries / 8; ++step) {
      uint32_t weights[4];
      this->pack(step, weights);
#pragma unroll
      for (int j = 0; j < 4 * kPanels; ++j) {
        uint32_t b[4];
        ldmatrix<true>(b,
                       (first ^ j % 4 * 2 * kChunk) + j / 4 * kPanelBytes + 16 * step * kRowBytes);
        mma<T>(sums + 8 * j, weights, b);
        mma<T>(sums + 8 * j + 4, weights, b + 2);
      }
    }
  }

  Stages ring_;
};

}  // namespace torch_ext::fc_softmax::fused::sm80
