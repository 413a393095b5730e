// The tuning constants of the main loop on mma.sync.
#pragma once

namespace torch_ext::fc_softmax::fused::sm80 {

// The most shared memory that a thread block gets on compute capabilities 8.6, 8.9 and 12.0. All
// cards keep to it, so that they run the same code.
constexpr int kMaxSharedBytes = 99 << 10;

// Panels of 16 KiB in shared memory.
constexpr int kRingPanels = 4;

// Panels between two barriers, in the kernel that stores its tiles.
constexpr int kStoreStagePanels = 1;

}  // namespace torch_ext::fc_softmax::fused::sm80
