#include "runtime/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace plancha {
namespace {

constexpr float kLargest = std::numeric_limits<float>::max();
constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;

// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A Gumbel-max draw, as a race: each token arrives after an exponential time divided by its
// weight. The times depend only on (seed, position, token), not on who else runs.
class Race {
 public:
  Race(uint64_t seed, int position) : stream_(mix(mix(seed + kGolden) + position * kGolden)) {}

  void enter(int token, float weight) {
    const double uniform = (double(int64_t(mix(stream_ + token * kGolden) >> 12)) + 0.5) * 0x1p-52;
    // The time is at least `uniform`, so few entrants need the logarithm.
    if (weight <= best_speed_ * uniform) return;
    const double speed = weight / -std::log1p(-uniform);
    if (speed > best_speed_) best_speed_ = speed, winner_ = token;
  }

  int winner() const { return winner_; }

 private:
  uint64_t stream_;
  double best_speed_ = 0;
  int winner_ = -1;
};

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary)
    : kernels_(kernels),
      vocabulary_(vocabulary),
      adjusted_(padded(vocabulary)),
      weights_(padded(vocabulary)),
      counts_(vocabulary) {
  candidates_.reserve(vocabulary);
}

Sample Sampler::sample(float* logits, const LogitsRequest& request, int position) {
  if (!request.allowed.empty())
    for (int token = 0; token < vocabulary_; ++token)
      logits[token] = request.allowed[token / 8] >> token % 8 & 1 ? logits[token] : -HUGE_VALF;
  Sample sample;
  sample.token = request.sampling ? choose(logits, request, position) : request.token;
  if (sample.token >= 0 && request.logprobs) score(logits, request, sample);
  return sample;
}

int Sampler::best_of(const float* logits) const {
  const int best = kernels_.argmax(logits, vocabulary_);
  return best >= 0 && std::isfinite(logits[best]) ? best : -1;
}

int Sampler::choose(const float* raw, const LogitsRequest& request, int position) {
  const Sampling& sampling = *request.sampling;
  const float* logits = adjust(raw, request);
  const int best = best_of(logits);
  if (best < 0 || sampling.temperature == 0) return best;

  // The best token's weight is 1, so min_p is itself the smallest weight allowed.
  const float total = kernels_.exponentiate(logits, vocabulary_, logits[best],
                                            1 / sampling.temperature, weights_.data());
  Race race(sampling.seed, position);
  if (sampling.top_k > 0 || sampling.top_p < 1) {
    shortlist(sampling, total);
    for (const Candidate& candidate : candidates_) race.enter(candidate.token, candidate.value);
  } else {
    for (int token = 0; token < vocabulary_; ++token)
      if (weights_[token] >= sampling.min_p) race.enter(token, weights_[token]);
  }
  return race.winner();
}

const float* Sampler::adjust(const float* raw, const LogitsRequest& request) {
  const Sampling& sampling = *request.sampling;
  if (sampling.logit_bias.empty() && sampling.only.empty() && request.banned.empty() &&
      request.prompt.empty() && request.output.empty())
    return raw;

  float* logits = adjusted_.data();
  std::copy_n(raw, vocabulary_, logits);
  for (const auto& [token, bias] : sampling.logit_bias) logits[token] += bias;

  // Bit 0 marks a token of the prompt; the bits above count it in the output.
  for (int token : request.prompt) counts_[token] |= 1;
  for (const auto& [token, count] : request.output) counts_[token] += 2 * count;
  const auto penalise = [&](int token) {
    const uint32_t count = std::exchange(counts_[token], 0);
    float& logit = logits[token];
    if (count == 0 || logit == -HUGE_VALF) return;  // the clamp below would let it back in
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    logit = std::clamp(logit, -kLargest, kLargest);
    if (count < 2) return;
    logit -= sampling.frequency_penalty * float(count / 2);
    logit -= sampling.presence_penalty;
  };
  std::ranges::for_each(request.prompt, penalise);
  std::ranges::for_each(request.output, penalise, &TokenCount::token);
  if (!sampling.only.empty()) {
    for (int token : sampling.only) counts_[token] = 1;
    for (int token = 0; token < vocabulary_; ++token)
      if (!std::exchange(counts_[token], 0)) logits[token] = -HUGE_VALF;
  }
  for (int token : request.banned) logits[token] = -HUGE_VALF;
  return logits;
}

// Leaves in candidates_ the tokens that pass min_p, top_k and top_p.
void Sampler::shortlist(const Sampling& sampling, float total) {
  const size_t top_k = sampling.top_k > 0 ? sampling.top_k : vocabulary_;
  // Sorting the vocabulary takes milliseconds, so lower a bar until enough tokens are over it.
  double mass = 0;
  bool mass_is_all = true;
  for (float bar : {1e-3f, 1e-5f, 1e-8f, 0.f}) {
    bar = std::max(bar, sampling.min_p);
    candidates_.clear();
    mass = 0;
    for (int token = 0; token < vocabulary_; ++token) {
      if (weights_[token] < bar) continue;
      candidates_.push_back({weights_[token], token});
      mass += weights_[token];
    }
    if (candidates_.size() >= top_k || bar == sampling.min_p) break;
    if (sampling.top_k <= 0 && sampling.min_p == 0 && mass >= double(sampling.top_p) * total) {
      mass_is_all = false;
      break;
    }
  }
  if (candidates_.size() > top_k) {
    std::nth_element(candidates_.begin(), candidates_.begin() + top_k, candidates_.end());
    candidates_.resize(top_k);
  }
  if (sampling.top_p == 1) return;

  std::sort(candidates_.begin(), candidates_.end());
  mass = 0;
  for (const Candidate& candidate : candidates_) mass += candidate.value;
  double wanted = sampling.top_p * (mass_is_all ? mass : total);
  size_t kept = 0;
  do wanted -= candidates_[kept++].value;
  while (wanted > 0 && kept < candidates_.size());
  candidates_.resize(kept);
}

void Sampler::score(const float* logits, const LogitsRequest& request, Sample& sample) {
  const int best = best_of(logits);
  if (best < 0) {
    sample.token = -1;
    return;
  }
  const float top = logits[best];
  const float log_total =
      std::log(kernels_.exponentiate(logits, vocabulary_, top, 1, weights_.data()));
  const auto logprob = [&](float logit) { return logit - top - log_total; };
  const auto rank = [&](int token) {
    const float own = logits[token];
    int place = 1;
    for (int other = 0; other < token; ++other) place += logits[other] >= own;
    for (int other = token + 1; other < vocabulary_; ++other) place += logits[other] > own;
    return place;
  };
  sample.logprob = logprob(logits[sample.token]);
  sample.rank = rank(sample.token);
  for (int token : request.named)
    sample.named.emplace_back(token, logprob(logits[token]), rank(token));

  const int alternatives = *request.logprobs;
  // A heap of the best so far, with the worst of them on top.
  candidates_.clear();
  for (int token = 0; token < vocabulary_ && alternatives > 0; ++token) {
    if (int(candidates_.size()) == alternatives) {
      if (logits[token] <= candidates_.front().value) continue;
      std::pop_heap(candidates_.begin(), candidates_.end());
      candidates_.pop_back();
    }
    candidates_.push_back({logits[token], token});
    std::push_heap(candidates_.begin(), candidates_.end());
  }
  std::sort_heap(candidates_.begin(), candidates_.end());
  for (const Candidate& each : candidates_)
    if (each.value > -HUGE_VALF) sample.top.emplace_back(each.token, logprob(each.value));
}

}  // namespace plancha
