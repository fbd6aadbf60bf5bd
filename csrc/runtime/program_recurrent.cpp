// The ops of a Program that keep a recurrent state.
#include <algorithm>
#include <cmath>

#include "runtime/dispatch.h"
#include "runtime/program.h"

namespace plancha {
namespace {

// The delta rule adds this to the squared length of each query and key.
constexpr float kLengthEpsilon = 1e-6f;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

}  // namespace

void Program::add_recurrent(const char* name, RecurrentLayer layer) {
  require(!is_selected_, "a recurrent layer needs every row");
  const int index = recurrent_.admit(std::move(layer));
  add_stage({name, [=, this](Step&) { recurrent_.run(index); },
             [=, this](const Step&) { return recurrent_.work(index); }});
}

void Program::convolve(Rows x, std::span<const float> weights, bool has_silu,
                       std::span<const TilePlace> tiles, Rows out) {
  const int taps = int(weights.size() / padded(x.width)) - 1;
  require(taps > 1 && taps <= kMaxTaps && weights.size() % padded(x.width) == 0 &&
              out.width == x.width && int(tiles.size()) == ceil_div(x.width, kTileChannels),
          "the convolution does not fit its input");
  const Convolution layer{weights.data(), taps, has_silu};
  const auto scan = [=, this](int tile, const Scan& own) { kernels_.convolve(layer, tile, own); };
  add_recurrent("convolution", {x, out, tiles, (taps - 1) * kTileChannels, scan});
}

void Program::recur(Rows x, Rows steps, Rows strengths, const Recurrence& rule,
                    std::span<const TilePlace> tiles, Rows out) {
  const int heads = steps.width, key_heads = rule.key_heads, key_dim = rule.key_dim;
  const int value_dim = out.width / heads, head_tiles = ceil_div(value_dim, kPanel);
  const bool corrects = strengths.data;
  require(key_dim <= kMaxHeadDim && heads % key_heads == 0 && out.width % heads == 0 &&
              x.width - out.width == 2 * int64_t(key_heads) * key_dim &&
              (!corrects || strengths.width == heads) && rule.heads.size() == size_t(heads) &&
              tiles.size() == size_t(heads) * head_tiles,
          "the recurrence does not fit its inputs");
  // A row of `x`, and then each head's decay and strength.
  const int key_width = key_heads * key_dim, width = x.width + 2 * heads;
  auto& memory = prepared_[width];
  memory.reserve(size_t(max_tokens_) * padded(width));
  const Rows prepared{memory.data(), width};
  const auto norm = find_row_op(kernels_, "norm").run;
  // With these weights, an RMS norm gives keys a length of 1, and queries one of 1 / sqrt(key_dim).
  std::vector<float> weights(2 * key_width, 1 / std::sqrt(float(key_dim)));
  std::fill_n(weights.begin(), key_width, 1 / float(key_dim));

  unfused_.push_back([=](const Step&, int row) {
    const int normed = corrects ? 2 * key_width : 0;
    norm({{{x[row], normed}},
          {{weights.data(), normed}},
          kLengthEpsilon / key_dim,
          key_dim,
          {prepared[row], normed}},
         0);
    float* gates = std::copy(x[row] + normed, x[row] + x.width, prepared[row] + normed);
    for (int head = 0; head < heads; ++head) {
      const float step = softplus(steps[row][head] + rule.heads[head].step_bias);
      *gates++ = std::exp(step * rule.heads[head].rate);
      *gates++ = corrects ? 1 / (1 + std::exp(-strengths[row][head])) : step;
    }
  });
  const auto scan = [=, this](int tile, const Scan& own) {
    const int head = tile / head_tiles, first = tile % head_tiles * kPanel;
    const int key_head = rule.keys_alternate ? head % key_heads : head / (heads / key_heads);
    const int column = head * value_dim + first;
    kernels_.recur({.query = (corrects ? 0 : out.width + key_width) + key_head * key_dim,
                    .key = (corrects ? key_width : out.width) + key_head * key_dim,
                    .value = (corrects ? 2 * key_width : 0) + column,
                    .gates = x.width + 2 * head,
                    .out = column,
                    .key_dim = key_dim,
                    .columns = std::min(kPanel, value_dim - first),
                    .corrects = corrects,
                    .skip = rule.heads[head].skip},
                   own);
  };
  add_recurrent("recurrence", {prepared, out, tiles, key_dim * kPanel, scan});
}

void Program::accept_drafts(const Batch& batch) {
  const ThreadPool::Turn turn(pool_);
  recurrent_.accept_drafts(batch);
}

}  // namespace plancha
