// What becomes of a matmul's sums: biases, residuals, activations and gates.
//
// Layout: sums are a panel's floats for one token, and outputs are rows of floats.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

PLANCHA_INLINE F32 activate(F32 x, const Activation& activation) {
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
