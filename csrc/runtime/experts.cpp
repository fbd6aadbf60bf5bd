#include "runtime/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/batch.h"

namespace plancha {

void ExpertRunner::admit(const Experts& experts, int width, int max_tokens) {
  const size_t count = experts.gates.size();
  require(experts.chosen > 0 && size_t(experts.chosen) <= count && experts.ups.size() == count &&
              experts.downs.size() == count,
          "there are too few experts");
  const int inner = experts.gates[0].weights.rows, slots = max_tokens * experts.chosen;
  const auto check = [&](const std::vector<Linear>& layers, int rows, int columns) {
    const WeightFormat* format = layers[0].weights.format;
    for (const auto& [weights, bias] : layers)
      require(weights.format == format && weights.rows == rows &&
                  weights.matrix.columns == padded(columns),
              "the experts differ in shape or format");
    packed_.reserve(PackedInput::size(*format, padded(columns), slots));
  };
  check(experts.gates, inner, width);
  check(experts.ups, inner, width);
  check(experts.downs, width, inner);
  hidden_.reserve(size_t(slots) * padded(inner));
  results_.reserve(size_t(slots) * padded(width));
}

void ExpertRunner::run(const Experts& experts, int tokens, Rows x, Rows scores, Rows add_to,
                       Rows out) {
  route(experts, tokens, scores);
  const Rows hidden{hidden_.data(), experts.gates[0].weights.rows};
  const Rows results{results_.data(), x.width};
  const Pass gate{experts.gates, Finish::kStore}, up{experts.ups, Finish::kGate};
  if (experts.gates[0].weights.format == experts.ups[0].weights.format) {
    multiply(experts, {gate, up}, x, false, hidden);
  } else {
    multiply(experts, {gate}, x, false, hidden);
    multiply(experts, {up}, x, false, hidden);
  }
  multiply(experts, {{experts.downs, Finish::kStore}}, hidden, true, results);

  pool_.run(tokens, [&](int token, int) {
    float* sum = out[token];
    std::copy_n(add_to[token], x.width, sum);
    for (const Pick& pick : std::span(picks_).subspan(token * experts.chosen, experts.chosen)) {
      const float* result = results[pick.slot];
      for (int i = 0; i < x.width; ++i) sum[i] += pick.share * result[i];
    }
  });
}

Work ExpertRunner::work(const Experts& experts) const {
  Work total;
  for (size_t expert = 0; expert < experts.gates.size(); ++expert) {
    const int tokens = starts_[expert + 1] - starts_[expert];
    for (const auto* layers : {&experts.gates, &experts.ups, &experts.downs}) {
      const PackedMatrix& weights = (*layers)[expert].weights;
      if (tokens)
        total += matmul_work(*weights.format, weights.rows, weights.matrix.columns, tokens);
    }
  }
  return total;
}

void ExpertRunner::route(const Experts& experts, int tokens, Rows scores) {
  picks_.resize(size_t(tokens) * experts.chosen);
  pool_.run(tokens, [&](int token, int) {
    const float* row = scores[token];
    const auto picks = std::span(picks_).subspan(token * experts.chosen, experts.chosen);
    // An insertion sort that keeps only the best. Ties go to the lower number.
    for (int expert = 0; expert < scores.width; ++expert) {
      int rank = std::min(expert, experts.chosen);
      for (; rank > 0 && row[expert] > row[picks[rank - 1].expert]; --rank)
        if (rank < experts.chosen) picks[rank] = picks[rank - 1];
      if (rank < experts.chosen) picks[rank].expert = expert;
    }
    const auto weight = [&](int expert) { return std::exp(row[expert] - row[picks[0].expert]); };
    float total = 0;
    for (int i = 0; i < (experts.normalise ? experts.chosen : scores.width); ++i)
      total += weight(experts.normalise ? picks[i].expert : i);
    for (Pick& pick : picks) pick.share = weight(pick.expert) / total;
  });

  starts_.assign(scores.width + 1, 0);
  for (Pick& pick : picks_) pick.slot = starts_[pick.expert + 1]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (Pick& pick : picks_) pick.slot += starts_[pick.expert];
}

void ExpertRunner::multiply(const Experts& experts, std::initializer_list<Pass> passes, Rows in,
                            bool by_slot, Rows out) {
  const WeightFormat& format = *passes.begin()->layers[0].weights.format;
  const auto input_of = [&](int expert) {
    const int columns = padded(in.width), start = starts_[expert];
    return PackedInput(format, columns, starts_[expert + 1] - start,
                       packed_.data() + PackedInput::size(format, columns, start), schedule_);
  };
  // A token's picks have the same input, so it is rounded once and copied to the others.
  const int alike = by_slot ? 1 : experts.chosen;
  pool_.run(int(picks_.size()) / alike, [&](int index, int) {
    const auto picks = std::span(picks_).subspan(index * alike, alike);
    const auto place = [&](const Pick& pick) { return pick.slot - starts_[pick.expert]; };
    const PackedInput first = input_of(picks[0].expert);
    first.pack(in[by_slot ? picks[0].slot : index], place(picks[0]));
    for (const Pick& pick : picks.subspan(1))
      input_of(pick.expert).copy(first, place(picks[0]), place(pick));
  });

  matmuls_.clear();
  products_.clear();
  products_.reserve(experts.gates.size() * passes.size());  // so that the spans stay valid
  for (int expert = 0; expert < int(experts.gates.size()); ++expert) {
    if (starts_[expert] == starts_[expert + 1]) continue;
    const Rows rows{out[starts_[expert]], out.width};
    for (const auto& [layers, finish] : passes) {
      const Linear& layer = layers[expert];
      products_.push_back(
          {layer.weights.matrix, layer.bias, finish, experts.activation, rows, rows});
    }
    matmuls_.push_back({input_of(expert), std::span(products_).last(passes.size())});
  }
  run_matmuls(matmuls_, schedule_, pool_);
}

}  // namespace plancha
