// What becomes of a matmul's sums: biases, residuals, activations and gates.
//
// Layout: sums are a panel's floats for one token, and outputs are rows of floats.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

// x * CDF(x) = max(x, 0) - |x| * CDF(-|x|), to within 1e-7. The polynomial is a minimax fit to the
// logarithm of that tail, which has none of the cancellation that 1 + erf(x) has.
PLANCHA_INLINE F32 gelu(F32 x) {
  constexpr float kTerms[] = {-5.23474666e-4f, 5.56730943e-3f, -3.69661829e-2f,
                              -0.318041901f,   -0.79793518f,   -0.693144468f};
  const F32 size = min(splat(6.f), abs(x));
  F32 logarithm = splat(2.18810326e-5f);
  PLANCHA_UNROLL
  for (float term : kTerms) logarithm = fma(logarithm, size, splat(term));
  return fma(-size, exp(logarithm), max(F32{}, x));
}

PLANCHA_INLINE F32 activate(F32 x, const Activation& activation) {
  if (activation.is_erf) return gelu(x);
  x = min(splat(activation.limit), x);
  const F32 exponent = x * fma(x * x, splat(-activation.cubic), splat(-activation.slope));
  const F32 y = x / (1.f + exp(min(splat(88.f), exponent)));
  return activation.squares ? y * x : y;
}

// One token's sums for a panel.
using PanelSums = F32[kPanelVectors];

// Kept out of line, as it is the same for every format and tile shape.
[[gnu::noinline]] inline void finish(const Product& product, const PanelSums& sums, float unit,
                                     int token, int panel) {
  const Activation activation = product.activation;
  const float* correction = product.corrections ? product.corrections[token] : nullptr;
  PLANCHA_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    const int row = panel * kPanel + v * kLanes;
    F32 y = sums[v] * unit;
    if (product.bias) y += load<F32>(product.bias + row);
    if (correction) y += load<F32>(correction + row);
    if (product.finish == Finish::kAdd) y += load<F32>(product.operand[token] + row);
    if (product.finish == Finish::kActivate) y = activate(y, activation);
    if (product.finish == Finish::kGate) {
      const F32 limit = splat(activation.limit);
      y = (min(limit, max(-limit, y)) + activation.shift) *
          activate(load<F32>(product.operand[token] + row), activation);
    }
    store(product.out[token] + row, y);
  }
}

}  // namespace plancha::PLANCHA_ISA
