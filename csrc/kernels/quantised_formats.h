// The formats whose codes are multiplied as integers. formats.h explains their members.
//
// Layout: each struct's Block lists its fields. The last axis of every field is the panel's rows.
#pragma once

#include "kernels/formats.h"

namespace plancha::PLANCHA_ISA {

// A group's 4-bit codes: the first 16 in the low halves of its bytes, the rest in the high.
using Nibbles = uint32_t[4][kPanel];

PLANCHA_INLINE U32 nibbles(const Nibbles& words, int step, int row) {
  return load<U32>(&words[step % 4][row]) >> (step / 4 * 4) & 0x0f0f0f0f;
}

// Each byte's bits from `first` on, moved to where a code's fifth bit belongs.
PLANCHA_INLINE U32 moved_bits(U32 words, int first, uint32_t mask) {
  return (first < 4 ? words << (4 - first) : words >> (first - 4)) & mask;
}

PLANCHA_INLINE U32 fifth_bits(const uint32_t* words, int bit) {
  return moved_bits(load<U32>(words), bit, 0x10101010);
}

// The 4-bit floats, doubled to make them whole and raised by 12 to make them unsigned.
constexpr int8_t kE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr int8_t kNonLinear[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};

// For formats in which a block has one f16 scale, and perhaps one f16 minimum.
template <int MaxCode, int Zero>
struct HalfScaled : QuantisedFormat<MaxCode, Zero> {
  PLANCHA_INLINE static F32 scale(const auto& block, int, int, int row) {
    return load_f16(&block.scale[row]);
  }
};

struct Q8_0 : HalfScaled<kSigned, 0> {
  struct Block {
    uint16_t scale[kPanel];
    uint32_t codes[8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return load<U32>(&block.codes[step][row]);
  }
};

struct Q4_0 : HalfScaled<15, 8> {
  struct Block {
    uint16_t scale[kPanel];
    Nibbles codes;
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return nibbles(block.codes, step, row);
  }
};

struct Q4_1 : HalfScaled<15, 0> {
  struct Block {
    uint16_t scale[kPanel], minimum[kPanel];
    Nibbles codes;
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return nibbles(block.codes, step, row);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int, int, int row) {
    return load_f16(&block.minimum[row]);
  }
};

// In these two, packing has moved the fifth bit of column 4 * step + i to bit `step` of byte i.
struct Q5_0 : HalfScaled<31, 16> {
  struct Block {
    uint16_t scale[kPanel];
    uint32_t fifth[kPanel];
    Nibbles codes;
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return nibbles(block.codes, step, row) | fifth_bits(&block.fifth[row], step);
  }
};

struct Q5_1 : HalfScaled<31, 0> {
  struct Block {
    uint16_t scale[kPanel], minimum[kPanel];
    uint32_t fifth[kPanel];
    Nibbles codes;
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return nibbles(block.codes, step, row) | fifth_bits(&block.fifth[row], step);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int, int, int row) {
    return load_f16(&block.minimum[row]);
  }
};

PLANCHA_INLINE U32 two_bits(const auto& block, int group, int step, int row) {
  return load<U32>(&block.codes[group >> 2][step][row]) >> (group & 3) * 2 & 0x03030303;
}

// Each span has a byte: a factor for the scale in its low half, and for the minimum in its high.
struct Q2_K : QuantisedFormat<3, 0, 16, 8> {
  struct Block {
    uint8_t factors[8][2][kPanel];
    uint32_t codes[2][8][kPanel];
    uint16_t scale[kPanel], depth[kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    return two_bits(block, group, step, row);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return load_f16(&block.scale[row]) * to_float(load_i8(&block.factors[group][span][row]) & 15);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int group, int span, int row) {
    const I32 factors = load_i8(&block.factors[group][span][row]) >> 4 & 15;
    return -load_f16(&block.depth[row]) * to_float(factors);
  }
};

struct Q3_K : QuantisedFormat<7, 4, 16, 8> {
  struct Block {
    uint32_t high[8][kPanel], codes[2][8][kPanel];
    uint8_t low_factors[8][kPanel], high_factors[4][kPanel];
    uint16_t scale[kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const U32 high = load<U32>(&block.high[step][row]);
    const U32 third = (group < 2 ? high << (2 - group) : high >> (group - 2)) & 0x04040404;
    return two_bits(block, group, step, row) | third;
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    const unsigned at = 2 * group + span;
    const I32 low = load_i8(&block.low_factors[at % 8][row]) >> at / 8 * 4 & 15;
    const I32 high = load_i8(&block.high_factors[at % 4][row]) >> at / 4 * 2 & 3;
    return load_f16(&block.scale[row]) * to_float((low | high << 4) - 32);
  }
};

// Eight groups, each with a 6-bit factor for the block's scale and another for its minimum.
template <int MaxCode>
struct SixBitScaled : QuantisedFormat<MaxCode, 0, kGroup, 8> {
  PLANCHA_INLINE static U32 low_bits(const auto& block, int group, int step, int row) {
    return load<U32>(&block.codes[group >> 1][step][row]) >> (group & 1) * 4 & 0x0f0f0f0f;
  }
  // The first four groups have a byte each. The others borrow its top two bits.
  PLANCHA_INLINE static F32 factor(const auto& block, int which, int group, int row) {
    const int shift = (group & 3) * 8;
    const U32 own = load<U32>(&block.factors[which][row]) >> shift;
    if (group < 4) return to_float(I32(own & 63));
    const U32 shared = load<U32>(&block.factors[2][row]) >> (shift + 4 * which);
    return to_float(I32((shared & 15) | (own >> 2 & 48)));
  }
  PLANCHA_INLINE static F32 scale(const auto& block, int group, int, int row) {
    return load_f16(&block.scale[row]) * factor(block, 0, group, row);
  }
};

struct Q4_K : SixBitScaled<15> {
  struct Block {
    uint16_t scale[kPanel], depth[kPanel];
    uint32_t factors[3][kPanel], codes[4][8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    return low_bits(block, group, step, row);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int group, int, int row) {
    return -(load_f16(&block.depth[row]) * factor(block, 1, group, row));
  }
};

struct Q5_K : SixBitScaled<31> {
  struct Block {
    uint16_t scale[kPanel], depth[kPanel];
    uint32_t factors[3][kPanel], high[8][kPanel], codes[4][8][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    return low_bits(block, group, step, row) | fifth_bits(&block.high[step][row], group);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int group, int, int row) {
    return -(load_f16(&block.depth[row]) * factor(block, 1, group, row));
  }
};

struct Q6_K : QuantisedFormat<63, 32, 16, 8> {
  struct Block {
    uint32_t low[2][2][8][kPanel];
    uint32_t high[2][8][kPanel];
    int8_t factors[8][2][kPanel];
    uint16_t scale[kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    const U32 low = load<U32>(&block.low[group >> 2][group & 1][step][row]) >> (group & 2) * 2;
    const U32 high = load<U32>(&block.high[group >> 2][step][row]);
    return (low & 0x0f0f0f0f) | moved_bits(high, (group & 3) * 2, 0x30303030);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return load_f16(&block.scale[row]) * to_float(load_i8(&block.factors[group][span][row]));
  }
};

struct IQ4_NL : HalfScaled<kSigned, 0> {
  using Block = Q4_0::Block;
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return look_up(kNonLinear, nibbles(block.codes, step, row));
  }
};

struct IQ4_XS : QuantisedFormat<kSigned, 0, kGroup, 8> {
  struct Block {
    uint16_t scale[kPanel];
    uint8_t high[2][kPanel], low[4][kPanel];
    Nibbles codes[8];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    return look_up(kNonLinear, nibbles(block.codes[group], step, row));
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int, int row) {
    const I32 low = load_i8(&block.low[group >> 1][row]) >> (group & 1) * 4 & 15;
    const I32 high = load_i8(&block.high[group >> 2][row]) >> (group & 3) * 2 & 3;
    return load_f16(&block.scale[row]) * to_float((low | high << 4) - 32);
  }
};

struct Mxfp4 : QuantisedFormat<24, 12> {
  struct Block {
    uint8_t exponent[kPanel];
    Nibbles codes;
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int, int step, int row) {
    return look_up(kE2M1, nibbles(block.codes, step, row));
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int, int, int row) {
    return F32((U32(load_i8(&block.exponent[row])) & 255) << 23) * 0.5f;
  }
};

struct Nvfp4 : QuantisedFormat<24, 12, 16, 4> {
  struct Block {
    float scale[kPanel];
    int8_t factors[4][2][kPanel];
    Nibbles codes[4];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    return look_up(kE2M1, nibbles(block.codes[group], step, row));
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int group, int span, int row) {
    return load_e4m3(&block.factors[group][span][row]) * 128 * load<F32>(&block.scale[row]);
  }
};

// The integers of AWQ, GPTQ and compressed-tensors: a scale and a zero point for some groups.
template <int Bits, int Groups>
struct Affine : QuantisedFormat<Bits == 4 ? 15 : kSigned, 0, kGroup, Groups> {
  struct Block {
    float scale[kPanel];
    int8_t zero[kPanel];
    uint32_t codes[Groups][Bits][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    if constexpr (Bits == 4) return nibbles(block.codes[group], step, row);
    return load<U32>(&block.codes[group][step][row]);
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int, int, int row) {
    return load<F32>(&block.scale[row]);
  }
  PLANCHA_INLINE static I32 zero(const Block& block, int row) { return load_i8(&block.zero[row]); }
  PLANCHA_INLINE static F32 minimum(const Block& block, int, int, int row) {
    return load<F32>(&block.scale[row]) * to_float(-zero(block, row));
  }
};

// MLX's integers: a scale, and a minimum that need be no multiple of it. A group has a word for
// each bit. They make up planes of 8, 4, 2 or 1 bits, the lowest first, in which a byte holds
// successive steps.
template <int Bits, int Groups>
struct Offset
    : QuantisedFormat<Bits == 8 ? kSigned : (1 << Bits) - 1, Bits == 6 ? 32 : 0, kGroup, Groups> {
  struct Block {
    float scale[kPanel], minimum[kPanel];
    uint32_t codes[Groups][Bits][kPanel];
  };
  PLANCHA_INLINE static U32 codes(const Block& block, int group, int step, int row) {
    U32 codes = {};
    PLANCHA_UNROLL
    for (int plane = 3; plane >= 0; --plane) {
      const int width = 1 << plane, done = Bits & -2 * width, shift = step * width % 8;
      if (!(Bits & width)) continue;
      const U32 words = load<U32>(&block.codes[group][done + step * width / 8][row]);
      codes |= (shift < done ? words << (done - shift) : words >> (shift - done)) &
               0x01010101u * ((1 << width) - 1) << done;
    }
    return codes;
  }
  PLANCHA_INLINE static F32 scale(const Block& block, int, int, int row) {
    return load<F32>(&block.scale[row]);
  }
  PLANCHA_INLINE static F32 minimum(const Block& block, int, int, int row) {
    return load<F32>(&block.minimum[row]);
  }
};

}  // namespace plancha::PLANCHA_ISA
