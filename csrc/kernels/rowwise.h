// Kernels over one token's row of activations or logits.
//
// Layout: a row is `width` floats, with its heads side by side, and then zeros up to a multiple of
// kPanel. A kernel may read that padding, and must leave it zero.
#pragma once

#include "kernels/math.h"

namespace plancha::PLANCHA_ISA {

inline void norm(const float* x, const float* weight, const float* bias, float epsilon, int count,
                 Range written, float* out) {
  const auto mean_of = [&](auto term) {
    if (count % kPanel == 0)
      return sum_of(count, [&](int i) { return term(load<F32>(x + i)); }) / float(count);
    // A head may end before its last vector does, and the row with it.
    const auto padded_term = [&](int i) {
      return keep_first(term(load_first(x + i, count - i)), count - i, 0);
    };
    return sum_of(count, padded_term) / float(count);
  };
  const float mean = bias ? mean_of([](F32 value) { return value; }) : 0;
  const float variance = mean_of([mean](F32 value) { return (value - mean) * (value - mean); });
  const float inverse = 1.f / __builtin_sqrtf(variance + epsilon);
  for (int i = written.begin; i < written.end; ++i) out[i] = (x[i] - mean) * inverse * weight[i];
  if (bias)
    for (int i = written.begin; i < written.end; ++i) out[i] += bias[i];
}

inline void rotate(const float* __restrict x, const float* __restrict turn, int pairs,
                   Range written, float* __restrict out) {
  const auto [begin, end] = written;
  for (int i = begin; i < smaller(end, pairs); ++i)
    out[i] = x[i] * turn[i] - x[pairs + i] * turn[pairs + i];
  for (int i = larger(begin, pairs); i < smaller(end, 2 * pairs); ++i)
    out[i] = x[i] * turn[i - pairs] + x[i - pairs] * turn[i];
  for (int i = larger(begin, 2 * pairs); i < end; ++i) out[i] = x[i];
}

inline void multiply_runs(const float* x, const float* gates, int runs, int length, bool is_sigmoid,
                          float* out) {
  const auto factors = [=](F32 gate) { return is_sigmoid ? sigmoid(gate) : gate; };
  if (length == 1) {
    for (int i = 0; i < runs; i += kLanes)
      store(out + i, load<F32>(x + i) * factors(load<F32>(gates + i)));
    return;
  }
  for (int run = 0; run < runs; ++run, x += length, out += length) {
    const float factor = factors(splat(gates[run]))[0];
    for (int i = 0; i < length; ++i) out[i] = x[i] * factor;
  }
}

inline void low_rank(const LowRank& update, const float* x, float* out) {
  for (int i = 0; i < update.outputs; i += kLanes) store(out + i, F32{});
  for (size_t r = 0; r < size_t(update.rank); ++r) {
    const float *down = update.down + r * update.inputs, *up = update.up + r * update.outputs;
    const F32 weight =
        splat(sum_of(update.inputs, [=](int i) { return load<F32>(down + i) * load<F32>(x + i); }));
    for (int i = 0; i < update.outputs; i += kLanes)
      store(out + i, fma(weight, load<F32>(up + i), load<F32>(out + i)));
  }
}

template <size_t Stride, size_t... Lane>
PLANCHA_INLINE F32 butterflies(F32 x, int order, std::index_sequence<Lane...> lanes) {
  if constexpr (Stride < kLanes) {
    if (int(Stride) >= order) return x;
    const F32 signs = {(Lane & Stride ? -1.f : 1.f)...};
    const F32 turned = x * signs + __builtin_shufflevector(x, x, (Lane ^ Stride)...);
    return butterflies<2 * Stride>(turned, order, lanes);
  }
  return x;
}

inline void hadamard(const float* x, int order, int width, float* out) {
  const float scale = 1 / __builtin_sqrtf(float(order));
  for (int i = 0; i < width; i += kLanes)
    store(out + i,
          butterflies<1>(load<F32>(x + i) * scale, order, std::make_index_sequence<kLanes>()));
  for (int stride = kLanes; stride < order; stride *= 2)
    for (int i = 0; i < width; i += kLanes) {
      if (i & stride) continue;
      const F32 first = load<F32>(out + i), second = load<F32>(out + i + stride);
      store(out + i, first + second);
      store(out + i + stride, first - second);
    }
}

inline void rebase(const float* __restrict x, const float* __restrict basis, int inputs,
                   int outputs, float* __restrict out) {
  for (int j = 0; j < outputs; ++j) out[j] = 0;
  for (int i = 0; i < inputs; ++i)
    for (int j = 0; j < outputs; ++j) out[j] += x[i] * basis[i * outputs + j];
}

// Whether the output is as wide as the first input, and is whole runs of this length.
inline bool has_runs(const RowCall& call, int length) {
  return length > 0 && call.out.width == call.inputs[0].width && call.out.width % length == 0;
}

inline bool is_in_place(const RowCall& call) { return call.out.data == call.inputs[0].data; }

inline int by_panel(const RowCall&) { return kPanel; }

// Calls visit(start, part to write) for each run of the call's size that its columns overlap.
PLANCHA_INLINE void for_each_run(const RowCall& call, auto visit) {
  const auto [begin, end] = call.columns;
  for (int at = begin / call.size * call.size; at < end; at += call.size)
    visit(at, Range{larger(begin - at, 0), smaller(end - at, call.size)});
}

// A program finds these by name, so a new one needs no other C++.
constexpr RowOp kRowOps[] = {
    {"add",
     [](const RowCall& call) {
       return has_runs(call, 1) && call.inputs[1].width == call.out.width;
     },
     [](const RowCall& call, int row) {
       const float *x = call.inputs[0][row], *y = call.inputs[1][row];
       float* out = call.out[row];
       for (int i = call.columns.begin; i < call.columns.end; ++i) out[i] = x[i] + y[i];
     },
     by_panel},
    // Each run of the first input, times one column of the second or, with a size, its sigmoid.
    {"multiply",
     [](const RowCall& call) {
       return has_runs(call, call.inputs[1].width) && call.out.data != call.inputs[1].data;
     },
     [](const RowCall& call, int row) {
       const auto& [x, gate] = call.inputs;
       multiply_runs(x[row], gate[row], gate.width, x.width / gate.width, call.size, call.out[row]);
     }},
    {"scale", [](const RowCall& call) { return has_runs(call, 1); },
     [](const RowCall& call, int row) {
       const float *x = call.inputs[0][row], factor = call.number;
       float* out = call.out[row];
       for (int i = call.columns.begin; i < call.columns.end; ++i) out[i] = x[i] * factor;
     },
     by_panel},
    // number * tanh(x / number)
    {"cap", [](const RowCall& call) { return has_runs(call, 1); },
     [](const RowCall& call, int row) {
       const float *x = call.inputs[0][row], limit = call.number;
       float* out = call.out[row];
       for (int i = call.columns.begin; i < call.columns.end; i += kLanes)
         store(out + i, (sigmoid(load<F32>(x + i) * (2 / limit)) - 0.5f) * (2 * limit));
     },
     by_panel},
    // The weights are the least value and the greatest.
    {"clamp", [](const RowCall& call) { return has_runs(call, 1) && call.weights[0].size == 2; },
     [](const RowCall& call, int row) {
       const float *x = call.inputs[0][row], *bounds = call.weights[0].data;
       const float least = bounds[0], greatest = bounds[1];
       float* out = call.out[row];
       for (int i = call.columns.begin; i < call.columns.end; ++i)
         out[i] = x[i] < least ? least : x[i] > greatest ? greatest : x[i];
     },
     by_panel},
    // sign(x) * sqrt(max(|x|, number))
    {"signed_root", [](const RowCall& call) { return has_runs(call, 1); },
     [](const RowCall& call, int row) {
       for (int i = 0; i < call.out.width; ++i) {
         const float x = call.inputs[0][row][i], size = __builtin_fabsf(x);
         call.out[row][i] =
             ((x > 0) - (x < 0)) * __builtin_sqrtf(size < call.number ? call.number : size);
       }
     }},
    // Each of as many heads as the size has its columns of the first input, and then of the second.
    {"join",
     [](const RowCall& call) {
       const auto& [x, y] = call.inputs;
       return call.size > 0 && y.data && x.width % call.size == 0 && y.width % call.size == 0 &&
              call.out.width - x.width == y.width;
     },
     [](const RowCall& call, int row) {
       float* out = call.out[row];
       for (int head = 0; head < call.size; ++head)
         for (const Rows& input : call.inputs) {
           const int count = input.width / call.size;
           std::memcpy(out, input[row] + head * count, count * sizeof(float));
           out += count;
         }
     }},
    // An RMS norm of each run of the given size or, with a bias, a layer norm. The weight repeats
    // if it is shorter than the row. The number is epsilon.
    {"norm",
     [](const RowCall& call) {
       const auto& [weight, bias] = call.weights;
       return has_runs(call, weight.size) && call.size > 0 && weight.size % call.size == 0 &&
              (!bias.data || bias.size == weight.size);
     },
     [](const RowCall& call, int row) {
       for_each_run(call, [&](int at, Range written) {
         const auto& [weight, bias] = call.weights;
         norm(call.inputs[0][row] + at, weight.data + at % weight.size,
              bias.data ? bias.data + at % weight.size : nullptr, call.number, call.size, written,
              call.out[row] + at);
       });
     },
     [](const RowCall& call) {
       if (is_in_place(call)) return call.size;
       return call.size == call.out.width ? kPanel : kHeadPiece;
     }},
    // RoPE on heads of the given size. The second input holds cosines, then sines.
    {"rotate",
     [](const RowCall& call) {
       return has_runs(call, call.size) && call.inputs[1].width <= call.size && !is_in_place(call);
     },
     [](const RowCall& call, int row) {
       for_each_run(call, [&](int at, Range written) {
         const auto& [x, angles] = call.inputs;
         rotate(x[row] + at, angles[row], angles.width / 2, written, call.out[row] + at);
       });
     },
     [](const RowCall&) { return kHeadPiece; }},
    // Multiplies each run of the given size by the orthonormal Hadamard matrix.
    {"hadamard",
     [](const RowCall& call) {
       return has_runs(call, call.size) && !(call.size & (call.size - 1));
     },
     [](const RowCall& call, int row) {
       const auto [begin, end] = call.columns;
       hadamard(call.inputs[0][row] + begin, call.size, end - begin, call.out[row] + begin);
     },
     [](const RowCall& call) { return larger(call.size, kPanel); }},
    // Multiplies each head of the given size by a square matrix.
    {"rebase",
     [](const RowCall& call) {
       return has_runs(call, call.size) && call.weights[0].size == int64_t(call.size) * call.size &&
              !is_in_place(call);
     },
     [](const RowCall& call, int row) {
       for (int at = call.columns.begin; at < call.columns.end; at += call.size)
         rebase(call.inputs[0][row] + at, call.weights[0].data, call.size, call.size,
                call.out[row] + at);
     },
     [](const RowCall& call) { return call.size; }},
};

inline float squared_distance(const float* x, const float* y, int count) {
  return sum_of(count, [=](int i) {
    const F32 difference = load_first(x + i, count - i) - load_first(y + i, count - i);
    return difference * difference;
  });
}

PLANCHA_INLINE F32 load_logits(const float* logits, int first, int count) {
  return keep_first(load<F32>(logits + first), count - first, -kInfinity);
}

inline int argmax(const float* logits, int count) {
  // Only the winning stretch is searched for the index, so most logits are read once.
  constexpr int kStretch = 512;
  float top = -kInfinity;
  int best = 0;
  F32 invalid = {};
  for (int start = 0; start < count; start += kStretch) {
    F32 tops = splat(-kInfinity);
    for (int i = start; i < smaller(start + kStretch, count); i += kLanes) {
      const F32 values = load_logits(logits, i, count);
      tops = max(tops, values);
      invalid = values != values ? splat(1.f) : invalid;
    }
    if (largest_lane(tops) > top) top = largest_lane(tops), best = start;
  }
  if (largest_lane(invalid) > 0) return -1;
  while (logits[best] != top) ++best;
  return best;
}

inline float exponentiate(const float* logits, int count, float top, float scale, float* out) {
  return sum_of(count, [=](int i) {
    const F32 weights = exp((load_logits(logits, i, count) - top) * scale);
    store(out + i, weights);
    return weights;
  });
}

}  // namespace plancha::PLANCHA_ISA
