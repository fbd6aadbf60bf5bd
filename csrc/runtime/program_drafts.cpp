// The ops of a Program that only trained drafters need.
#include <algorithm>
#include <cmath>

#include "runtime/program.h"

namespace plancha {

void Program::store_only(Rows keys, Rows values, const CacheSpec& spec) {
  require(!is_selected_, "storing needs every row");
  store(admit({keys, keys, values, spec, {1, 1, nullptr}, keys}, pages_).cache, keys, values);
}

Program::RowFinder Program::admit(RowPlace place, int width) {
  const size_t size = kept_row_bytes(width);
  require(place.layer_group >= 0 && place.layer_group < kMaxSize && place.offset % 4 == 0 &&
              place.offset + kPageTokens * size <= pages_.page_bytes && !is_selected_ &&
              !is_encoder_,
          "the kept rows do not fit their page");
  layer_groups_ = std::max(layer_groups_, place.layer_group + 1);
  has_cache_ = true;
  return [=, this](const Step& step, int row, int back) -> float* {
    const Token& token = step.batch.tokens[row];
    const std::vector<int>& pages = step.batch.page_table(token.sequence, place.layer_group);
    const int position = token.position - back;
    if (position < 0 || size_t(position / kPageTokens) >= pages.size()) return nullptr;
    const int page = pages[position / kPageTokens];
    if (page < 0) return nullptr;
    return reinterpret_cast<float*>(pages_.data + page * pages_.page_bytes + place.offset +
                                    position % kPageTokens * size);
  };
}

void Program::keep_row(Rows x, RowPlace place) {
  unfused_.push_back([=, find = admit(place, x.width)](const Step& step, int row) {
    float* scale = find(step, row, 0);
    if (!scale) return;
    const auto finite = [](float value) { return std::isfinite(value) ? value : 0.f; };
    float peak = 1e-25f;
    for (float value : std::span(x[row], x.width)) peak = std::max(peak, std::abs(finite(value)));
    const float unit = *scale = peak / INT16_MAX;
    std::transform(x[row], x[row] + x.width, reinterpret_cast<int16_t*>(scale + 1),
                   [&](float value) { return int16_t(std::rint(finite(value) / unit)); });
  });
  // The next token may be another thread's.
  add_stage({"keeping", [](Step&) {}});
}

void Program::previous_row(RowPlace place, Rows out) {
  unfused_.push_back([=, find = admit(place, out.width)](const Step& step, int row) {
    const float* scale = find(step, row, 1);
    if (!scale) return void(std::fill_n(out[row], out.width, 0.f));
    const auto* codes = reinterpret_cast<const int16_t*>(scale + 1);
    std::transform(codes, codes + out.width, out[row],
                   [unit = *scale](int16_t code) { return code * unit; });
  });
}

void Program::convolve_chunk(Rows x, Rows changes, std::span<const float> weights, Rows out) {
  const int taps = int(weights.size() / x.width), groups = changes.width / std::max(1, taps);
  require(taps > 0 && weights.size() % x.width == 0 && groups > 0 &&
              changes.width == taps * groups && x.width % groups == 0 && out.width == x.width &&
              out.data != x.data && out.data != changes.data && !is_selected_,
          "the convolution does not fit its input");
  const auto convolve_row = [=](const Step& step, int row) {
    const std::vector<Token>& tokens = step.batch.tokens;
    std::fill_n(out[row], out.width, 0.f);
    for (int tap = 0; tap < taps && tap <= row; ++tap) {
      if (tokens[row - tap].sequence != tokens[row].sequence) break;
      for (int group = 0, column = 0; group < groups; ++group)
        for (const int end = column + x.width / groups; column < end; ++column)
          out[row][column] +=
              (weights[size_t(tap) * x.width + column] + changes[row][tap * groups + group]) *
              x[row - tap][column];
    }
  };
  add_stage({"convolution", [=, this](Step& step) {
               pool_.run(step.rows, [&](int row, int) { convolve_row(step, row); });
             }});
}

}  // namespace plancha
