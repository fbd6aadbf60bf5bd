#include "runtime/affinity.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#endif

namespace plancha {

#ifdef __linux__
namespace {

using Mask = std::vector<unsigned long>;
// Linux's own limit on CPUs.
constexpr size_t kMaskBits = 8192, kWordBits = 8 * sizeof(unsigned long);

Mask mask_of(std::span<const int> members) {
  Mask mask(kMaskBits / kWordBits);
  for (size_t member : members)
    if (member < kMaskBits) mask[member / kWordBits] |= 1ul << member % kWordBits;
  return mask;
}

void set_affinity(const Mask& mask) {
  syscall(SYS_sched_setaffinity, 0, kMaskBits / 8, mask.data());
}

}  // namespace

ScopedAffinity::ScopedAffinity(std::span<const int> cpus) {
  if (cpus.empty()) return;
  Mask current = mask_of({});
  if (syscall(SYS_sched_getaffinity, 0, kMaskBits / 8, current.data()) < 0) return;
  saved_ = std::move(current);
  set_affinity(mask_of(cpus));
}

ScopedAffinity::~ScopedAffinity() {
  if (!saved_.empty()) set_affinity(saved_);
}

void place_memory(std::span<std::byte> memory, std::span<const int> nodes) {
  const uintptr_t page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t first = (start + page - 1) / page * page;
  const uintptr_t end = (start + memory.size()) / page * page;
  if (first >= end) return;
  syscall(SYS_mbind, first, end - first, nodes.size() == 1 ? MPOL_PREFERRED : MPOL_INTERLEAVE,
          mask_of(nodes).data(), kMaskBits, 0);
}
#else
ScopedAffinity::ScopedAffinity(std::span<const int>) {}
ScopedAffinity::~ScopedAffinity() {}
void place_memory(std::span<std::byte>, std::span<const int>) {}
#endif

}  // namespace plancha
