#pragma once

#include <vector>

#include "kernels/api.h"
#include "runtime/batch.h"
#include "runtime/thread_pool.h"

namespace plancha {

// Draws tokens from rows of logits, in vLLM's order of operations. One serves one thread.
// Passes over the vocabulary go by slices, the same whether or not other threads help with them.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocabulary);

  // Overwrites the logits of tokens that are not allowed.
  // The token is -1 if the logits are not numbers or leave nothing to choose.
  Sample sample(float* logits, const LogitsRequest& request, int position,
                ThreadPool* helpers = nullptr);

 private:
  struct Candidate {
    float value;
    int token;

    // Ties go to the lower token id.
    bool operator<(const Candidate& other) const {
      return value != other.value ? value > other.value : token < other.token;
    }
  };

  // Gives body(tokens) for each slice.
  template <class Body>
  auto map_slices(const Body& body) const;
  void prefer_group(float* logits, int first) const;
  int best_of(const float* logits) const;
  float exponentiate(const float* logits, float top, float scale);
  void keep_over(float bar);
  int choose(const float* logits, const LogitsRequest& request, int position);
  const float* adjust(const float* logits, const LogitsRequest& request);
  void shortlist(const Sampling& sampling, float total);
  void score(const float* logits, const LogitsRequest& request, Sample& sample);

  const Kernels& kernels_;
  int vocabulary_;
  ThreadPool* helpers_ = nullptr;
  std::vector<float> adjusted_, weights_;
  std::vector<uint32_t> counts_;  // all zero between calls
  std::vector<int> passed_;
  std::vector<Candidate> candidates_;
};

}  // namespace plancha
