#include "shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>

namespace torch_ext::shm {
namespace {

void check(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

std::string label(uint64_t token) {
  return "torch_ext-" + std::to_string(token);
}

// The kernel releases a record lock when its process ends, and a forked child does not inherit it.
flock lock_on_byte(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

std::unique_ptr<Segment> Segment::create(size_t bytes) {
  uint64_t token = 0;
  check(getrandom(&token, sizeof(token), 0) >= 0, "getrandom");
  const int descriptor = memfd_create(label(token).c_str(), MFD_CLOEXEC);
  check(descriptor >= 0, "memfd_create");
  std::unique_ptr<Segment> segment(new Segment(descriptor, token));
  check(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0, "fchmod");
  while (fallocate(descriptor, 0, 0, static_cast<off_t>(bytes)) != 0) {
    check(errno == EINTR, "fallocate");
  }
  segment->map(bytes);
  return segment;
}

std::unique_ptr<Segment> Segment::open(const Address& address, size_t bytes) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  std::array<char, 64> target{};
  if (readlink(path.c_str(), target.data(), target.size() - 1) < 0 ||
      target.data() != "/memfd:" + label(address.token) + " (deleted)") {
    return nullptr;
  }
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  check(descriptor >= 0, "open");
  std::unique_ptr<Segment> segment(new Segment(descriptor, address.token));
  segment->map(bytes);
  return segment;
}

Segment::~Segment() {
  if (memory_ != nullptr) munmap(memory_, bytes_);
  close(descriptor_);
}

Segment::Address Segment::address() const {
  return {getpid(), descriptor_, token_};
}

void Segment::join(int rank) const {
  const flock lock = lock_on_byte(rank);
  check(fcntl(descriptor_, F_SETLK, &lock) == 0, "fcntl");
}

bool Segment::is_present(int rank) const {
  // Unlike F_GETLK, this also sees ranks that are threads of this process.
  flock lock = lock_on_byte(rank);
  check(fcntl(descriptor_, F_OFD_GETLK, &lock) == 0, "fcntl");
  return lock.l_type != F_UNLCK;
}

void Segment::map(size_t bytes) {
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor_, 0);
  check(memory != MAP_FAILED, "mmap");
  memory_ = memory;
  bytes_ = bytes;
}

}  // namespace torch_ext::shm
