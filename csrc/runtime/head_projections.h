#pragma once

#include <vector>

#include "runtime/matmul.h"
#include "runtime/scratch.h"

namespace plancha {

// A matrix for each head of a row. It takes the last `columns` of that head.
struct HeadProjections {
  std::vector<PackedMatrix> matrices;
  int columns;
};

class HeadProjector {
 public:
  HeadProjector(const Schedule& schedule, ThreadPool& pool) : schedule_(schedule), pool_(pool) {}

  // Checks a layer, and makes room for it.
  void admit(const HeadProjections& layer, Rows x, Rows out, int max_tokens);
  // All the heads are one job.
  void run(const HeadProjections& layer, int tokens, Rows x, Rows out);

 private:
  const Schedule& schedule_;
  ThreadPool& pool_;
  std::vector<Product> products_;
  std::vector<Matmul> matmuls_;
  Scratch<std::byte> packed_;
  Scratch<float> results_;
};

}  // namespace plancha
