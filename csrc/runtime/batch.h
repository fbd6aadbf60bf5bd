// One step's input and output. backends/batch.py defines their meaning.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels/api.h"

namespace plancha {

// A change for each projection, in the order that they were recorded.
using Adapter = std::vector<LowRank>;

struct Token {
  int id;
  int position;
  int sequence;
  int segment = 0;                 // 1 in the second text of a pair
  int ahead = 0;                   // how many of the tokens after it are in its two-way span
  std::array<int, 3> shifts = {};  // of its time, row and column from its position, for RoPE
  FloatSpan given = {};            // its row, if it brings one
};

// The pages with the keys and values of another input, such as a recording.
struct Memory {
  std::vector<int> pages;
  int tokens = 0;
};

struct Bias {
  int token;
  float bias;
};

struct TokenCount {
  int token;
  uint32_t count;
};

struct Sampling {
  float temperature, top_p, min_p;
  int top_k;
  float repetition_penalty, frequency_penalty, presence_penalty;
  uint64_t seed;
  std::span<const Bias> logit_bias = {};
  std::span<const int> only = {};
};

struct LogitsRequest {
  int row;
  std::optional<Sampling> sampling;  // without it, `token` is scored
  int token;
  std::optional<int> logprobs;
  std::vector<uint8_t> allowed;
  std::vector<int> banned;
  std::span<const int> prompt;
  std::span<const TokenCount> output;
  std::vector<int> named = {};
  int grouped_from = 0;
};

struct Retention {
  int prompt = INT32_MAX;
  int recent = 0, chosen = 0;
  double share = 0;
  float margin = 0;
};

struct Checkpoint {
  int tokens;  // of its chunk, after which the state is saved
  std::vector<int> pages;
};

// One sequence's rows, and where its recurrent state is.
struct StateChunk {
  Range rows;
  int drafts = 0;
  bool is_first = false;  // so that the state starts as zeros
  std::vector<int> pages = {};
  std::vector<Checkpoint> checkpoints = {};
};

struct Batch {
  std::vector<Token> tokens;
  std::vector<std::vector<int>> page_tables;  // [sequence][layer group]; -1 is a freed page
  std::vector<LogitsRequest> logits_requests;
  std::vector<std::pair<int, int>> page_copies;
  std::vector<const Adapter*> adapters = {};  // each sequence's, or null; empty if none has one
  std::vector<Retention> retentions = {};     // each sequence's; empty if all keep everything
  int groups = 1;
  std::vector<StateChunk> states = {};  // each sequence's, if the model has recurrent layers
  std::vector<Memory> memories = {};    // each sequence's, if the model has cross attention

  const std::vector<int>& page_table(int sequence, int group) const {
    return page_tables[size_t(sequence) * groups + group];
  }
  const Retention& retention(int sequence) const {
    static constexpr Retention kEverything;
    return retentions.empty() ? kEverything : retentions[sequence];
  }
};

struct Sample {
  int token = -1;
  float logprob = 0;
  int rank = 0;
  std::vector<std::pair<int, float>> top;
  std::vector<std::tuple<int, float, int>> named;  // token, logprob and rank
};

inline void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

}  // namespace plancha
