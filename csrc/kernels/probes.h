// Loops that do one thing as fast as the machine can. Each returns how much it did.
//
// Layout: memory is plain bytes, read as a few streams side by side.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

constexpr int kProbeChains = 12;

template <class Vector>
PLANCHA_INLINE void use(Vector value) {
  [[maybe_unused]] volatile auto sink = value[0];
}

inline int64_t read(const std::byte* memory, size_t size, int streams) {
  const size_t length = size / streams / 64 * 64;
  U32 sum = {};
  for (size_t at = 0; at < length; at += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(memory + stream * length + at + 2048);
      sum ^= load<U32>(memory + stream * length + at);
    }
  }
  use(sum);
  return int64_t(length) * streams;
}

template <class Vector, class Step>
PLANCHA_INLINE int64_t spin(int rounds, Step step) {
  Vector chains[kProbeChains];
  for (int i = 0; i < kProbeChains; ++i) chains[i] = Vector(lane_numbers() + (rounds + i));
  for (int round = 0; round < rounds; ++round) {
    PLANCHA_UNROLL
    for (Vector& chain : chains) chain = step(chain);
  }
  PLANCHA_UNROLL
  for (Vector chain : chains) use(chain);
  return int64_t(rounds) * kProbeChains * kLanes;
}

inline int64_t spin_floats(int rounds) {
  return spin<F32>(rounds, [](F32 x) { return fma(x, splat(0.5f), splat(1)); });
}

inline int64_t spin_integers(int rounds) {
  const U32 factors = U32(lane_numbers() + rounds);
#ifdef PLANCHA_DOT_PAIRS
  return 4 * spin<U32>(rounds, [=](U32 x) { return x + U32(dot_pairs(x, factors)); });
#else
  return 4 * spin<I32>(rounds, [=](I32 x) { return dot_quads(x, factors, U32(x)); });
#endif
}

}  // namespace plancha::PLANCHA_ISA
