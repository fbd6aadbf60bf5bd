#include "runtime/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/batch.h"

namespace plancha {

void ExpertRunner::admit(const Experts& experts, int width, int max_tokens) {
  const size_t count = experts.ups.size();
  require(experts.routing.chosen > 0 && size_t(experts.routing.chosen) <= count &&
              experts.downs.size() == count &&
              (experts.gates.empty() || experts.gates.size() == count),
          "there are too few experts");
  const int groups = experts.routing.groups;
  require(groups == 1 || (groups > 1 && count % groups == 0 && count / groups >= 2),
          "the experts do not fall into groups");
  keys_.reserve(pool_.size() * 2 * count);
  const int inner = experts.ups[0].weights.rows, slots = max_tokens * experts.routing.chosen;
  const auto check = [&](const std::vector<Linear>& layers, int rows, int columns) {
    const WeightFormat* format = layers[0].weights.format;
    for (const auto& [weights, bias] : layers)
      require(weights.format == format && weights.rows == rows &&
                  weights.matrix.columns == padded(columns),
              "the experts differ in shape or format");
    packed_.reserve(PackedInput::size(*format, padded(columns), slots));
  };
  if (!experts.gates.empty()) check(experts.gates, inner, width);
  check(experts.ups, inner, width);
  check(experts.downs, width, inner);
  hidden_.reserve(size_t(slots) * padded(inner));
  results_.reserve(size_t(slots) * padded(width));
}

void ExpertRunner::run(const Experts& experts, int tokens, Rows x, Rows scores, Rows add_to,
                       Rows out) {
  sort_tokens(experts.routing, tokens, scores);
  const Rows hidden{hidden_.data(), experts.ups[0].weights.rows};
  const Rows results{results_.data(), x.width};
  const Pass gate{experts.gates, Finish::kStore}, up{experts.ups, Finish::kGate};
  if (experts.gates.empty()) {
    multiply(experts, {{experts.ups, Finish::kActivate}}, x, false, hidden);
  } else if (experts.gates[0].weights.format == experts.ups[0].weights.format) {
    multiply(experts, {gate, up}, x, false, hidden);
  } else {
    multiply(experts, {gate}, x, false, hidden);
    multiply(experts, {up}, x, false, hidden);
  }
  multiply(experts, {{experts.downs, Finish::kStore}}, hidden, true, results);

  pool_.run(tokens, [&](int token, int) {
    float* sum = out[token];
    if (add_to.data)
      std::copy_n(add_to[token], x.width, sum);
    else
      std::fill_n(sum, x.width, 0.f);
    for (const Pick& pick :
         std::span(picks_).subspan(token * experts.routing.chosen, experts.routing.chosen)) {
      const float* result = results[pick.slot];
      for (int i = 0; i < x.width; ++i) sum[i] += pick.share * result[i];
    }
  });
}

Work ExpertRunner::work(const Experts& experts) const {
  Work total;
  for (size_t expert = 0; expert < experts.ups.size(); ++expert) {
    const int tokens = starts_[expert + 1] - starts_[expert];
    for (const auto* layers : {&experts.gates, &experts.ups, &experts.downs}) {
      if (!tokens || layers->empty()) continue;
      const PackedMatrix& weights = (*layers)[expert].weights;
      total += matmul_work(*weights.format, weights.rows, weights.matrix.columns, tokens);
    }
  }
  return total;
}

void ExpertRunner::sort_tokens(const Routing& routing, int tokens, Rows scores) {
  picks_.resize(size_t(tokens) * routing.chosen);
  pool_.run(tokens, [&](int token, int thread) {
    route(routing, {scores[token], size_t(scores.width)}, keys_.data() + thread * 2 * scores.width,
          std::span(picks_).subspan(token * routing.chosen, routing.chosen));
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
  const int alike = by_slot ? 1 : experts.routing.chosen;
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
  products_.reserve(experts.ups.size() * passes.size());  // so that the spans stay valid
  for (int expert = 0; expert < int(experts.ups.size()); ++expert) {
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
