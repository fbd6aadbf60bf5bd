// Layout: streams are runs of bytes, all the same distance apart.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

// Keeps memory busy while the arithmetic runs. Each advance fetches the next `stride` bytes of one
// of a few streams, which take turns.
struct Lookahead {
  const std::byte* next;
  int stride;
  size_t distance = 0, extent = 0;  // between two streams, and from the first to the last
  size_t turn = 0;

  // Rounds up to a multiple of `Lines`, which saves on looping.
  template <int Lines, int Locality>
  PLANCHA_INLINE void advance() {
    for (int offset = 0; offset < stride; offset += 64 * Lines) {
      PLANCHA_UNROLL
      for (int line = 0; line < Lines; ++line)
        __builtin_prefetch(next + turn + offset + 64 * line, 0, Locality);
    }
    const bool is_last = turn == extent;
    next += is_last ? stride : 0;
    turn = is_last ? 0 : turn + distance;
  }
};

}  // namespace plancha::PLANCHA_ISA
