// A program with the ops of recurrent layers, in buffers with not a byte to spare.
#pragma once

#include <numeric>

#include "network.h"

namespace plancha {

// The logits of 70 tokens, in chunks. With drafts, all but a chunk's first token are those.
inline Floats run_recurrent(const Kernels& kernels, int threads, int chunk, bool has_drafts) {
  constexpr int kTokens = 70, kKeyHeads = 2, kKeyDim = 9, kHeads = 6, kValueDim = 43, kTaps = 4;
  constexpr int kInner = kHeads * kValueDim, kWidth = kInner + 2 * kKeyHeads * kKeyDim;
  constexpr int kPageBytes = 8192, kPages = 3 + 2 * 12;
  std::mt19937 random(5);
  std::deque<Floats> memory;
  const auto floats = [&](int count, int width, int stride) -> Floats& {
    Floats& values = memory.emplace_back(size_t(count) * stride);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = int(i % stride) < width ? float(random() % 2001) / 1000 - 1 : 0;
    return values;
  };
  const auto rows = [&](int width) {
    return Rows{memory.emplace_back(chunk * padded(width)).data(), width};
  };
  const auto matrix = [&](int outputs, int inputs) {
    Floats& values = floats(padded(outputs) * padded(inputs), 1, 1);
    for (size_t i = 0; i < values.size(); ++i) {
      const int row = int(i / kPanel / padded(inputs) * kPanel + i % kPanel);
      if (row >= outputs || int(i / kPanel % padded(inputs)) >= inputs) values[i] = 0;
    }
    const Matrix packed{reinterpret_cast<std::byte*>(values.data()), padded(inputs)};
    return PackedMatrix{&find_format(kernels, "F32"), packed, outputs};
  };
  std::vector<TilePlace> places(kPages);
  for (int page = 0; page < kPages; ++page) places[page] = {page, 0};
  std::vector<Recurrence::Head> heads;
  for (int head = 0; head < kHeads; ++head) heads.push_back({0.3f, -0.02f * head, 0.5f});

  std::vector<std::byte> pages((2 * kPages + 3) * kPageBytes, std::byte(0xff));
  ThreadPool pool(threads);
  Program p(kernels, pool, kSchedule, chunk, {pages.data(), 2 * kPages + 3, kPageBytes});
  const Rows x = rows(kWidth), steps = rows(kHeads), mixed = rows(kWidth), delta = rows(kInner);
  const Rows mamba = rows(kInner), gated = rows(kInner), both = rows(2 * kInner);
  const Rows projected = rows(kTokens), scaled = rows(kTokens), logits = rows(kTokens);
  p.embed(matrix(kTokens, kWidth), 1, x);
  p.embed(matrix(kTokens, kHeads), 1, steps);
  p.convolve(x, floats(kTaps + 1, kWidth, padded(kWidth)), true, std::span(places).first(2), mixed);
  p.recur(mixed, steps, steps, {kKeyHeads, kKeyDim, true, heads}, {&places[2], 12}, delta);
  p.recur(mixed, steps, {}, {kKeyHeads, kKeyDim, false, heads}, {&places[14], 12}, mamba);
  p.map_rows("multiply", {{mamba, steps}, {}, 0, 1, gated});
  p.map_rows("join", {{delta, gated}, {}, 0, 2, both});
  p.project_heads(both, {{matrix(kTokens / 2, 200), matrix(kTokens / 2, 200)}, 200}, projected);

  // Sparse attention over n-grams. Its index reads embeddings, which all instruction sets have
  // alike.
  constexpr int kHeadDim = 10, kIndexDim = 3;
  const Rows numbers = rows(3), history = rows(3), ngrams = rows(kTokens), roots = rows(kTokens);
  const Rows stored = rows(kHeadDim), index_keys = rows(kIndexDim), seen = rows(kTokens),
             sum = rows(kTokens);
  Floats& delays = floats(kTaps + 1, 0, kPanel);
  for (int back = 0; back < 3; ++back) delays[(kTaps - 1 - back) * kPanel + back] = 1;
  const uint64_t multipliers[] = {1234567, 7654321, 1000003};
  const NgramHash::Head hashed[] = {{2, 31, 0}, {3, 37, 31}};
  const CacheSpec cache{&find_kv_format(kernels, "INT16"), kHeadDim, 8 * kIndexDim * sizeof(float)};
  p.token_numbers(numbers);
  p.convolve(numbers, delays, false, std::span(places).last(1), history);
  p.embed_ngrams(history, matrix(68, kTokens / 2), kTokens / 2, {multipliers, hashed, 4}, ngrams);
  p.map_rows("signed_root", {{ngrams}, {}, 1e-6f, 0, roots});
  p.embed(matrix(kTokens, kHeadDim), 1, stored);
  p.embed(matrix(kTokens, kIndexDim), 1, index_keys);
  p.choose_keys({steps, index_keys, 4, 3, 0, 0});
  p.attend_chosen({roots, stored, stored, cache, {0.3f, INT32_MAX, nullptr}, seen});

  p.map_rows("scale", {{projected}, {}, 0.01f, 0, scaled});
  p.map_rows("add", {{scaled, seen}, {}, 0, 0, sum});
  p.map_rows("cap", {{sum}, {}, 3, 0, logits});
  p.sample(logits);

  Floats out;
  std::vector<int> state(kPages), copy(kPages);
  std::iota(state.rbegin(), state.rend(), 0);
  std::iota(copy.begin(), copy.end(), kPages);
  for (int first = 0; first < kTokens; first += chunk) {
    const int count = std::min(chunk, kTokens - first), drafts = has_drafts ? count - 1 : 0;
    Batch batch{{}, {{2 * kPages, 2 * kPages + 2, 2 * kPages + 1}}, {}, {}};
    for (int at = first; at < first + count; ++at)
      batch.tokens.push_back({at * at % kTokens, at, 0});
    batch.states = {{{0, count}, drafts, first == 0, state, {{1, copy}}}};
    p.run(batch);
    for (int row = 0; row < count; ++row) out.insert(out.end(), logits[row], logits[row] + kTokens);
    if (!has_drafts) continue;
    std::swap(state, copy);  // it goes on from the checkpoint
    batch.states = {{{0, drafts}, 0, false, state}};
    p.accept_drafts(batch);
  }
  return out;
}

}  // namespace plancha
