#include "runtime/routing.h"

#include <algorithm>
#include <cmath>

namespace plancha {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// An insertion sort that keeps only the best. Ties go to the lower number.
void pick_best(std::span<const float> keys, std::span<Pick> picks) {
  const int count = int(picks.size());
  for (int expert = 0; expert < int(keys.size()); ++expert) {
    int rank = std::min(expert, count);
    for (; rank > 0 && keys[expert] > keys[picks[rank - 1].expert]; --rank)
      if (rank < count) picks[rank] = picks[rank - 1];
    if (rank < count) picks[rank].expert = expert;
  }
}

// A group is as good as its two best experts together.
void drop_worst_groups(const Routing& routing, std::span<float> keys, float* merits) {
  const int size = int(keys.size()) / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    const auto own = keys.subspan(group * size, size);
    Pick best[2];
    pick_best(own, best);
    merits[group] = own[best[0].expert] + own[best[1].expert];
  }
  for (int group = 0; group < routing.groups; ++group) {
    int better = 0;
    for (int other = 0; other < routing.groups; ++other)
      better += other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
    if (better >= routing.chosen_groups) std::fill_n(&keys[group * size], size, -HUGE_VALF);
  }
}

}  // namespace

void route(const Routing& routing, std::span<const float> scores, float* scratch,
           std::span<Pick> picks) {
  if (routing.is_sigmoid) {
    const std::span keys(scratch, scores.size());
    for (size_t i = 0; i < keys.size(); ++i)
      keys[i] = sigmoid(scores[i]) + (routing.bias ? routing.bias[i] : 0);
    if (routing.groups > 1) drop_worst_groups(routing, keys, scratch + keys.size());
    pick_best(keys, picks);
  } else {
    pick_best(scores, picks);
  }
  const float top = scores[picks[0].expert];
  const auto weight = [&](float x) { return routing.is_sigmoid ? sigmoid(x) : std::exp(x - top); };
  float total = 0;
  if (routing.normalise)
    for (const Pick& pick : picks) total += weight(scores[pick.expert]);
  else if (routing.is_sigmoid)
    total = 1;
  else
    for (float score : scores) total += weight(score);
  for (Pick& pick : picks) {
    pick.share = weight(scores[pick.expert]) / (total + routing.epsilon);
    if (routing.scales) pick.share *= routing.scales[pick.expert];
  }
}

}  // namespace plancha
