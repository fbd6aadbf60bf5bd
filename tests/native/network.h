// A program with every op in it, with random weights, in buffers with not a byte to spare.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <random>
#include <string>

#include "runtime/dispatch.h"
#include "runtime/program.h"

namespace plancha {

using Floats = std::vector<float>;

constexpr Activation kSilu = {1, 0, HUGE_VALF, 0};
constexpr Schedule kSchedule = {12, 8 << 10, 5, 4096, 4, 9, 0};

inline bool same_bits(const Floats& a, const Floats& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

inline void scramble(std::span<std::byte> bytes, std::mt19937& random) {
  for (size_t at = 0; at < bytes.size(); at += 4) {
    const uint32_t word = random();
    std::memcpy(&bytes[at], &word, std::min<size_t>(4, bytes.size() - at));
  }
}

// Random bytes, but for the top byte of each scale or float, which gives it a moderate size.
inline std::vector<std::byte> random_weights(const WeightFormat& format, int rows, int columns,
                                             std::mt19937& random) {
  const size_t block_bytes = size_t(format.block_bytes) * kPanel;
  const size_t blocks = size_t(ceil_div(rows, kPanel)) * ceil_div(columns, format.block_columns);
  std::vector<std::byte> bytes(blocks * block_bytes);
  const std::string name = format.name;
  const bool is_float = name == "F32" || name == "F16" || name == "BF16";
  for (std::byte* block = bytes.data(); block < bytes.data() + bytes.size(); block += block_bytes) {
    const auto moderate = [&](size_t from, size_t count, size_t size) {
      for (size_t i = 1; i <= count; ++i)
        block[from + i * size - 1] =
            std::byte((size == 1 ? 125 : 0x3c) + random() % 2 + (size > 1) * (random() & 0x80));
    };
    scramble({block, block_bytes}, random);
    if (is_float)
      moderate(0, kPanel * kPanel, format.block_bytes / kPanel);
    else if (name == "MXFP4")
      moderate(0, kPanel, 1);
    else if (name == "Q2_K")
      moderate(block_bytes - 4 * kPanel, 2 * kPanel, 2);
    else if (name.starts_with("GRID"))
      moderate(0, kPanel, 2);
    else if (name == "Q6_K" || name == "Q3_K")
      moderate(block_bytes - 2 * kPanel, kPanel, 2);
    else if (name[0] == 'Q' || name.starts_with("IQ"))
      moderate(0, (name.ends_with("_1") || name.ends_with("_K") ? 2 : 1) * kPanel, 2);
    else
      moderate(0, (name.starts_with("OFFSET") ? 2 : 1) * kPanel, 4);
  }
  return bytes;
}

enum class Policy { kSliding, kHeavyHitters, kFetching };

struct Cache {
  const char* format;
  int head_dim, window;
  Policy policy;
  Retention retention;
};

inline size_t slab_bytes(const Kernels& kernels, const Cache& cache) {
  return find_kv_format(kernels, cache.format).token_bytes(cache.head_dim) * kPageTokens +
         (cache.policy == Policy::kHeavyHitters ? sizeof(HeavyHitters::Ledger) : 0);
}

struct Shape {
  int vocabulary = 77, width = 50, inner = 35, heads = 2, group = 3, experts = 5, chosen = 2;
  int positions = 300, pages = ceil_div(300, kPageTokens);
  const WeightFormat* format = nullptr;  // without one, floats that keep activations near 1
  bool is_noise = false;                 // whether even the format's scales are random bytes
  Schedule schedule = kSchedule;
  uint32_t seed = 3;
};

class Network {
 public:
  Network(const Kernels& kernels, int threads, int chunk, const Cache& cache, const Shape& shape)
      : chunk_(chunk),
        shape_(shape),
        random_(shape.seed),
        // With NaNs, as a stale page may hold.
        pages_(shape.pages * shape.heads * slab_bytes(kernels, cache), std::byte(0xff)),
        slow_pages_(pages_),
        pool_(threads),
        program_(kernels, pool_, shape.schedule, chunk, pool_of(pages_), pool_of(slow_pages_)) {
    const int head_dim = cache.head_dim, width = shape.width, vocabulary = shape.vocabulary;
    Program& p = program_;
    const int kv_width = shape.heads * head_dim, q_width = shape.group * kv_width;
    const Rows embedded = rows(width), placed = rows(width), x = rows(width), h = rows(width);
    p.embed(linear(vocabulary, width).weights, 7, embedded);
    p.embed_positions(linear(shape.positions, width).weights, placed);
    p.map_rows("add", {{embedded, placed}, {}, 0, 0, x});
    p.map_rows("norm", {{x}, {{vector(width), width}, {vector(width), width}}, 1e-5f, width, h});

    const Rows q = rows(q_width), k = rows(kv_width), v = rows(kv_width), normed = rows(q_width);
    const Rows turned = rows(q_width), mixed = rows(q_width), turns = rows(head_dim - 2);
    p.project(h, {{linear(q_width, width), Finish::kStore, kSilu, {}, q},
                  {linear(kv_width, width), Finish::kStore, kSilu, {}, k},
                  {linear(kv_width, width), Finish::kActivate, {1.6f, 0.07f, 3, 0}, {}, v}});
    p.map_rows("norm", {{q}, {{vector(head_dim), head_dim}}, 1e-5f, head_dim, normed});
    p.rope_angles({{vector(head_dim / 2 - 1), size_t(head_dim / 2 - 1)}, 1.1f, 0.1f, 99}, turns);
    p.map_rows("rotate", {{normed, turns}, {}, 0, head_dim, turned});
    const Rows spread = rows(q_width), rebased = rows(q_width);
    p.map_rows("hadamard", {{turned}, {}, 0, head_dim & -head_dim, spread});
    const std::span basis = floats(head_dim * head_dim, 1.5f / std::sqrt(float(head_dim)));
    p.map_rows("rebase", {{spread}, {{basis.data(), int(basis.size())}}, 0, head_dim, rebased});
    const KvFormat& format = find_kv_format(kernels, cache.format);
    const CacheSpec place{&format, head_dim, 0, floats(kv_width, 1),
                          floats(format.has_centroids ? 2 * kCentroids * kv_width : 0, 1)};
    const AttentionRule rule{1 / std::sqrt(float(head_dim)), cache.window,
                             vector(q_width / head_dim)};
    const AttentionCall call{rebased, k, v, place, rule, mixed};
    if (cache.policy == Policy::kSliding) p.attend(call);
    if (cache.policy == Policy::kHeavyHitters) p.attend_heavy_hitters(call);
    if (cache.policy == Policy::kFetching)
      p.attend_fetched(call, {&find_kv_format(kernels, "SKETCH"), head_dim, 0, floats(kv_width, 1)},
                       floats(head_dim * kv_width, 1), floats(kv_width, 1));
    const Rows attended = rows(width), scores = rows(shape.experts), y = rows(width),
               picked = rows(width);
    p.project(mixed, {{linear(width, q_width), Finish::kAdd, kSilu, x, attended}});

    // Routed from the embeddings, which every instruction set computes almost alike.
    p.project(x, {{linear(shape.experts, width), Finish::kStore, kSilu, {}, scores}});
    Experts experts{{}, {}, {}, {1.7f, 0, 2, 1}, {shape.chosen, true}};
    for (int i = 0; i < shape.experts; ++i) {
      experts.gates.push_back(linear(shape.inner, width));
      experts.ups.push_back(linear(shape.inner, width));
      experts.downs.push_back(linear(width, shape.inner));
    }
    p.mix_experts(attended, scores, experts, attended, y);
    p.select({{y, picked}});
    logits_ = rows(vocabulary);
    p.project(picked, {{linear(vocabulary, width), Finish::kStore, kSilu, {}, logits_}});
    p.sample(logits_);
    for (const auto& [inputs, outputs] : {std::pair{width, q_width},
                                          {width, kv_width},
                                          {width, kv_width},
                                          {q_width, width},
                                          {width, shape.experts},
                                          {width, vocabulary}}) {
      const int rank = outputs == shape.experts ? 0 : 3;
      adapter_.push_back({small_rows(rank, inputs), small_rows(rank, outputs), rank, padded(inputs),
                          padded(outputs)});
    }
  }

  // For each draw, its logits and then the best logprob, or NaN if nothing was drawn.
  Floats run(const Batch& batch) {
    Floats out;
    int row = 0;
    for (const Sample& sample : program_.run(batch)) {
      out.insert(out.end(), logits_[row], logits_[row] + logits_.width);
      out.push_back(sample.top.empty() ? NAN : sample.top[0].second);
      ++row;
    }
    return out;
  }

  const Adapter* adapter() const { return &adapter_; }

  void scramble_pages(std::mt19937& random) {
    scramble(pages_, random);
    scramble(slow_pages_, random);
  }

 private:
  float* vector(int size) {
    Floats& values = memory_.emplace_back(size);
    for (float& value : values) value = float(random_() % 2001) / 1000 - 1;
    return values.data();
  }

  std::span<float> floats(int size, float scale) {
    const std::span values(vector(size), size);
    for (float& value : values) value *= scale;
    return values;
  }

  PagePool pool_of(std::vector<std::byte>& pages) const {
    return {pages.data(), shape_.pages, pages.size() / shape_.pages};
  }

  float* small_rows(int count, int width) {
    float* values = vector(count * padded(width));
    for (int i = 0; i < count * padded(width); ++i)
      values[i] *= i % padded(width) < width ? 0.1f : 0;
    return values;
  }

  Rows rows(int width) { return {memory_.emplace_back(chunk_ * padded(width)).data(), width}; }

  Linear linear(int outputs, int inputs) {
    const PackedMatrix weights = shape_.format ? coded(outputs, inputs) : plain(outputs, inputs);
    float* bias = vector(padded(outputs));
    std::fill(bias + outputs, bias + padded(outputs), 0.f);
    return {weights, bias};
  }

  PackedMatrix coded(int outputs, int inputs) {
    auto& bytes = weights_.emplace_back(random_weights(*shape_.format, outputs, inputs, random_));
    if (shape_.is_noise) scramble(bytes, random_);
    return {shape_.format, {bytes.data(), padded(inputs)}, outputs};
  }

  PackedMatrix plain(int outputs, int inputs) {
    float* values = vector(padded(outputs) * padded(inputs));
    for (int i = 0; i < padded(outputs) * padded(inputs); ++i) {
      const int row = i / kPanel / padded(inputs) * kPanel + i % kPanel;
      const bool is_padding = row >= outputs || i / kPanel % padded(inputs) >= inputs;
      values[i] *= is_padding ? 0 : 2 / std::sqrt(float(inputs));
    }
    const Matrix matrix{reinterpret_cast<std::byte*>(values), padded(inputs)};
    return {&find_format(program_.kernels(), "F32"), matrix, outputs};
  }

  int chunk_;
  Shape shape_;
  std::mt19937 random_;
  std::deque<Floats> memory_;
  std::deque<std::vector<std::byte>> weights_;
  std::vector<std::byte> pages_, slow_pages_;
  ThreadPool pool_;
  Program program_;
  Rows logits_;
  Adapter adapter_;
};

}  // namespace plancha
