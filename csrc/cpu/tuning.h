// The CPU toolkit's tuning constants. None changes a result.
#pragma once

#include <cstdint>

namespace torch_ext::cpu {

// Work is measured in the bytes that a dense loop reads and writes in the same time. Less than this
// is done before another thread has started.
constexpr int64_t kWorkPerThread = 256 << 10;

// Outputs this large would leave the cache before their next use. Streaming stores bypass the
// cache, which saves reading the output first.
constexpr int64_t kStreamedBytes = 16 << 20;
// In a shorter line, too many bytes share a cache line with a neighbour, and are read after all.
constexpr int64_t kShortestStreamedLine = 768;

}  // namespace torch_ext::cpu
