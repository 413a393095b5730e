#include "core/block_cache.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>

namespace torch_ext {
namespace {

constexpr size_t kSmallestBlock = size_t{128} << 10;  // below it, malloc keeps its pages mapped
constexpr size_t kLeastRoom = size_t{16} << 20;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallestReclaimable = size_t{16} << 20;

// Mapped directly, because malloc would hold on to the blocks that the cache drops.
struct Block {
  explicit Block(size_t bytes)
      : bytes(bytes),
        mapped_bytes(bytes >= 2 * kHugePage ? bytes + kHugePage : bytes),
        mapping(mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
                     0)),
        data(mapping) {
    TORCH_CHECK_WITH(OutOfMemoryError, mapping != MAP_FAILED, "torch_ext: cannot allocate ", bytes,
                     " bytes");
    size_t room = mapped_bytes;
    if (room > bytes && std::align(kHugePage, bytes, data, room) != nullptr) advise(MADV_HUGEPAGE);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { munmap(mapping, mapped_bytes); }

  // Only a hint, which may fail.
  void advise(int advice) const { madvise(data, bytes / kHugePage * kHugePage, advice); }

  size_t bytes;
  size_t mapped_bytes;
  void* mapping;
  void* data;
};

class BlockCache final : public c10::Allocator {
 public:
  static BlockCache& instance() {
    static auto* cache = new BlockCache;  // never destroyed: tensors may outlive static objects
    return *cache;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kSmallestBlock) return c10::GetCPUAllocator()->allocate(bytes);
    Block* block = take(bytes).release();
    c10::profiledCPUMemoryReporter().New(block->data, bytes);
    return {block->data, block, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    peak_bytes_ = live_bytes_;
    shrink_to(live_bytes_);
  }

 private:
  BlockCache() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::unique_ptr<Block> take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto fits = [&](const auto& block) {
      return block->bytes >= bytes && block->bytes - bytes <= bytes / 8;
    };
    std::unique_ptr<Block> block;
    if (const auto found = std::ranges::find_if(kept_, fits); found != kept_.end()) {
      block = std::move(*found);
      kept_.erase(found);
      kept_bytes_ -= block->bytes;
    } else {
      block = std::make_unique<Block>(bytes);
    }
    live_bytes_ += block->bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    shrink_to(peak_bytes_ +
              std::max(peak_bytes_ / 4, kLeastRoom));  // with room for a step's temporaries
    return block;
  }

  void shrink_to(size_t total) {
    for (; live_bytes_ + kept_bytes_ > total; kept_.pop_back()) kept_bytes_ -= kept_.back()->bytes;
  }

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    c10::profiledCPUMemoryReporter().Delete(block->data);
    if (block->bytes >= kSmallestReclaimable) block->advise(MADV_FREE);
    BlockCache& cache = instance();
    const std::lock_guard lock(cache.mutex_);
    cache.live_bytes_ -= block->bytes;
    cache.kept_bytes_ += block->bytes;
    cache.kept_.push_front(std::move(block));
  }

  std::mutex mutex_;
  std::list<std::unique_ptr<Block>> kept_;  // the newest first
  size_t kept_bytes_ = 0;
  size_t live_bytes_ = 0;
  size_t peak_bytes_ = 0;
};

}  // namespace

c10::Allocator* block_cache() {
  return &BlockCache::instance();
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_empty_cache() -> ()", [] { BlockCache::instance().empty(); });
}

}  // namespace torch_ext
