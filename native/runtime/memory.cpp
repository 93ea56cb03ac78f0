#include "runtime/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

namespace headrace {
namespace {

constexpr Index kArenaBytes = 128 << 20;
constexpr Index kAlignment = 128;

void release_pages(std::byte* start, Index bytes) {
  const Index page = sysconf(_SC_PAGESIZE), skipped = -reinterpret_cast<std::uintptr_t>(start) % page;
  if (bytes > skipped) madvise(start + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace

Mapping::Mapping(Index bytes) {
  const Index size = round_up(bytes, kHugePage) + kHugePage;
  void* region = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (region == MAP_FAILED) throw std::bad_alloc();
  region_.reset(region, [size](void* address) { munmap(address, size); });
  start_ = static_cast<std::byte*>(region) + -reinterpret_cast<std::uintptr_t>(region) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(start_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Mapping::prefault(Index start, Index end) const {
  constexpr Index kSmallestPage = 4096;
  for (; start < end; start += kSmallestPage) __atomic_fetch_or(as<volatile char>() + start, 0, __ATOMIC_RELAXED);
}

std::shared_ptr<std::byte> Arena::allocate(Index bytes) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Mapping> mapping = current_.lock();
  if (!mapping || used_ + bytes > capacity_) {
    const Index capacity = std::max(bytes, kArenaBytes);
    current_ = mapping = std::make_shared<Mapping>(capacity);
    capacity_ = capacity;
    used_ = 0;
  }
  std::byte* start = mapping->as<std::byte>() + used_;
  used_ += round_up(bytes, kAlignment);
  return {start, [mapping, bytes](std::byte* freed) mutable { release_pages(freed, bytes), mapping.reset(); }};
}

}  // namespace headrace
