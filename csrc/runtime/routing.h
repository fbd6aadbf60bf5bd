#pragma once

#include <span>

namespace plancha {

// How a token's experts are chosen and weighed. graph/layers.py defines the fields.
struct Routing {
  int chosen;
  bool normalise;
  bool is_sigmoid = false;
  float epsilon = 0;
  int groups = 1, chosen_groups = 1;
  const float* bias = nullptr;
  const float* scales = nullptr;
};

struct Pick {
  int expert;
  float share;
  int slot;  // its row when all picks are sorted by expert
};

// Fills in the experts and shares, the best first. `scratch` has room for as many as the scores,
// and one for each group.
void route(const Routing& routing, std::span<const float> scores, float* scratch,
           std::span<Pick> picks);

}  // namespace plancha
