#include "core/allocate.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <torch/library.h>

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/block_cache.h"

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

// `ulimit -v` and `ulimit -d` count kept blocks, whether or not the system has their pages back.
bool is_address_space_limited() {
  const auto is_limited = [](auto resource) {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  };
  return is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
}

class BlockCache final : public c10::Allocator {
 public:
  static BlockCache& instance() {
    static auto* cache = new BlockCache;  // never destroyed: tensors may outlive static objects
    return *cache;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kSmallestBlock) return c10::GetCPUAllocator()->allocate(bytes);
    void* data = take(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};  // copy-on-write accepts no other context
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void empty() {
    const std::lock_guard lock(mutex_);
    peak_bytes_ = live_bytes_;
    keep_at_most(0);
  }

 private:
  BlockCache() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  void* take(size_t bytes) {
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
      block = map(bytes);
    }
    const Block& live = *live_.emplace(block->data, std::move(block)).first->second;
    live_bytes_ += live.bytes;
    peak_bytes_ = std::max(peak_bytes_, live_bytes_);
    return live.data;
  }

  std::unique_ptr<Block> map(size_t bytes) {
    is_limited_ = is_address_space_limited();
    const size_t live = live_bytes_ + bytes;
    const size_t peak = std::max(peak_bytes_, live);
    keep_at_most(peak - live + std::max(peak / 4, kLeastRoom));  // room for a step's temporaries
    try {
      return std::make_unique<Block>(bytes);
    } catch (const c10::OutOfMemoryError&) {
      keep_at_most(0);
      return std::make_unique<Block>(bytes);
    }
  }

  void keep_at_most(size_t bytes) {
    for (; kept_bytes_ > bytes; kept_.pop_back()) kept_bytes_ -= kept_.back()->bytes;
  }

  void keep(void* data) {
    std::unique_lock lock(mutex_);
    std::unique_ptr<Block> block = std::move(live_.extract(data).mapped());
    if (block->bytes >= kSmallestReclaimable) {
      lock.unlock();  // this takes long
      block->advise(MADV_FREE);
      lock.lock();
    }
    if (block->bytes >= kHugePage) is_limited_ = is_address_space_limited();
    live_bytes_ -= block->bytes;
    kept_bytes_ += block->bytes;
    kept_.push_front(std::move(block));
    // PyTorch's allocator would fail for want of what lies unused here.
    if (is_limited_) keep_at_most(kLeastRoom);
  }

  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    instance().keep(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, std::unique_ptr<Block>> live_;  // by their data
  std::list<std::unique_ptr<Block>> kept_;                  // the newest first
  size_t kept_bytes_ = 0;
  size_t live_bytes_ = 0;
  size_t peak_bytes_ = 0;
  bool is_limited_ = false;  // remembered, as asking costs more than reusing a small block
};

}  // namespace

c10::Allocator* block_cache() {
  return &BlockCache::instance();
}

at::Tensor allocate(c10::SymIntArrayRef sizes, const at::TensorOptions& options,
                    at::MemoryFormat format) {
  if (!options.device().is_cpu()) return at::empty_symint(sizes, options, format);
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(sizes), block_cache(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   options.dtype().toScalarType(), format);
}

at::Tensor allocate_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides,
                            const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty_strided_symint(sizes, strides, options);
  return at::detail::empty_strided_generic(
      C10_AS_INTARRAYREF_SLOW(sizes), C10_AS_INTARRAYREF_SLOW(strides), block_cache(),
      c10::DispatchKeySet(c10::DispatchKey::CPU), options.dtype().toScalarType());
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_empty_cache() -> ()", [] { BlockCache::instance().empty(); });
}

}  // namespace torch_ext
