// Binding threads to CPUs and memory to NUMA nodes. Both only make things faster, so where the
// system refuses, or is not Linux, nothing happens.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace plancha {

// Keeps the calling thread on some CPUs while it lives. With none, it does nothing.
class ScopedAffinity {
 public:
  explicit ScopedAffinity(std::span<const int> cpus);
  ~ScopedAffinity();
  ScopedAffinity(const ScopedAffinity&) = delete;

 private:
  std::vector<unsigned long> saved_;
};

// Has the pages that lie wholly within this memory, and are not yet touched, come from one node if
// it has room, or from several in turns.
void place_memory(std::span<std::byte> memory, std::span<const int> nodes);

}  // namespace plancha
