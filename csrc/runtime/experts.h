#pragma once

#include <vector>

#include "runtime/matmul.h"
#include "runtime/routing.h"
#include "runtime/scratch.h"

namespace plancha {

struct Linear {
  PackedMatrix weights;
  const float* bias;  // or null
};

// One layer's MLPs, of which each token uses a few. There may be no gates.
struct Experts {
  std::vector<Linear> gates, ups, downs;
  Activation activation;
  Routing routing;
};

// Sorts a step's tokens by expert, so that each expert's weights are read once, in a matmul over
// all its tokens. A token's results are added in the order of its own ranking.
class ExpertRunner {
 public:
  ExpertRunner(const Schedule& schedule, ThreadPool& pool) : schedule_(schedule), pool_(pool) {}

  // Checks a layer, and makes room for it.
  void admit(const Experts& experts, int width, int max_tokens);
  // out = the chosen experts' outputs, each times its share, + add_to if there is one.
  void run(const Experts& experts, int tokens, Rows x, Rows scores, Rows add_to, Rows out);
  // That of the last run.
  Work work(const Experts& experts) const;

 private:
  struct Pass {
    const std::vector<Linear>& layers;
    Finish finish;
  };

  void sort_tokens(const Routing& routing, int tokens, Rows scores);
  void multiply(const Experts& experts, std::initializer_list<Pass> passes, Rows in, bool by_slot,
                Rows out);

  const Schedule& schedule_;
  ThreadPool& pool_;
  std::vector<Pick> picks_;  // [token][rank]
  std::vector<int> starts_;  // each expert's first slot, then the number of slots
  std::vector<Product> products_;
  std::vector<Matmul> matmuls_;
  Scratch<std::byte> packed_;
  Scratch<float> hidden_, results_, keys_;
};

}  // namespace plancha
