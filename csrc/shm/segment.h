// Memory that the ranks of one host share. It never has a name in the file system, so nothing
// outlives the processes, however they end.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace torch_ext::shm {

class Segment {
 public:
  // Where other processes of the same user find a segment.
  struct Address {
    int64_t process;
    int64_t descriptor;
    uint64_t token;  // random, so that a process on another host cannot be mistaken for the owner
  };

  // Zeroed, and reserved now so that it cannot run out later. Throws std::system_error.
  static std::unique_ptr<Segment> create(size_t bytes);
  // Null where the owner is out of sight: on another host, or in another container.
  static std::unique_ptr<Segment> open(const Address& address, size_t bytes);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  Address address() const;
  void* memory() const { return memory_; }

  // A rank is present from this call until its process drops the segment or ends.
  void join(int rank) const;
  bool is_present(int rank) const;

 private:
  Segment(int descriptor, uint64_t token) : descriptor_(descriptor), token_(token) {}
  void map(size_t bytes);

  int descriptor_;
  uint64_t token_;
  void* memory_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace torch_ext::shm
