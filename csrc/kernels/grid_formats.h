// The formats in which an index picks the sizes of 4 or 8 weights from a grid, and each has a sign.
// formats.h explains their members.
//
// Layout: a grid's word has a level's number in each half of each byte. Packing has moved the sign
// of column 4 * step + i to bit `step` of byte i. The last axis of every field is the panel's rows.
#pragma once

#include "kernels/formats.h"

namespace plancha::PLANCHA_ISA {

template <int MaxCode, int Zero, int Span>
struct GridFormat : QuantisedFormat<MaxCode, Zero, Span, 8> {
  static constexpr bool kIsGrid = true;

  // `levels` has the codes of the positive weights, and then of the negative.
  PLANCHA_INLINE static U32 with_signs(const int8_t (&levels)[16], U32 words, const uint32_t* signs,
                                       int step) {
    const U32 bits = load<U32>(signs);
    const U32 moved = step < 3 ? bits << (3 - step) : bits >> (step - 3);
    return look_up(levels, (words & 0x07070707) | (moved & 0x08080808));
  }
  // Each span has half a byte, which gives an odd factor.
  PLANCHA_INLINE static F32 factor(const auto& block, int group, int span, int row) {
    const unsigned at = group * (kGroup / Span) + span;
    const I32 halves = load_i8(&block.factors[at / 2][row]) >> at % 2 * 4 & 15;
    return load_f16(&block.scale[row]) * to_float(2 * halves + 1);
  }
};

// An index's ninth bit says which halves of its word to take, so one table of 256 serves.
struct Grid3 : GridFormat<30, 15, kGroup> {
  static constexpr int8_t kLevels[] = {16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0};
  struct Block {
    uint16_t scale[kPanel];
    uint8_t factors[4][kPanel], indices[8][8][kPanel], high[8][kPanel];
    uint32_t signs[8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const U32 high = U32(load_i8(&block.high[group][row])) << 2 >> step & 4;
    const U32 words = gather(grid_words, &block.indices[group][step][row]) >> high;
    return with_signs(kLevels, words, &block.signs[group][row], step);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return factor(block, group, span, row);
  }
};

struct SmallGrid3 : GridFormat<62, 31, kGroup> {
  static constexpr int8_t kLevels[] = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};
  struct Block {
    uint16_t scale[kPanel];
    uint8_t factors[4][kPanel], indices[8][8][kPanel];
    uint32_t signs[8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const U32 words = gather(grid_words + 256, &block.indices[group][step][row]);
    return with_signs(kLevels, words, &block.signs[group][row], step);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return factor(block, group, span, row) * 0.5f;
  }
};

// In these two, a word serves two steps: its low halves, and then its high.
constexpr int8_t kGrid2Levels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};

struct SmallGrid2 : GridFormat<kSigned, 0, kGroup> {
  struct Block {
    uint16_t scale[kPanel];
    uint8_t factors[4][kPanel], indices[8][4][kPanel];
    uint32_t signs[8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const U32 words = gather(grid_words + 512, &block.indices[group][step / 2][row]);
    return with_signs(kGrid2Levels, words >> step % 2 * 4, &block.signs[group][row], step);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return factor(block, group, span, row) * 0.125f;
  }
};

// An index has two more bits of its own, and a block chooses one of two grids.
struct Grid2 : GridFormat<kSigned, 0, 16> {
  struct Block {
    uint16_t scale[kPanel];
    uint8_t factors[8][kPanel], indices[8][4][kPanel], high[8][kPanel], grid[kPanel];
    uint32_t signs[8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const I32 high = (load_i8(&block.high[group][row]) >> step / 2 * 2 & 3) |
                     (load_i8(&block.grid[row]) & 1) << 2;
    uint32_t indices[kLanes];
    store(indices, (load_i8(&block.indices[group][step / 2][row]) & 255) | high << 8);
    const U32 words = gather(grid_words + 768, indices);
    return with_signs(kGrid2Levels, words >> step % 2 * 4, &block.signs[group][row], step);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return factor(block, group, span, row) * 0.125f;
  }
};

}  // namespace plancha::PLANCHA_ISA
