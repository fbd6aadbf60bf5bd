#pragma once

#include <chrono>
#include <string>

namespace plancha {

// The least that a stage must do.
struct Work {
  double bytes = 0;     // of weights, keys and values to read
  double products = 0;  // multiply-adds
  bool is_integer = false;

  void operator+=(const Work& more) {
    *this = {bytes + more.bytes, products + more.products, is_integer || more.is_integer};
  }
};

struct Timing {
  std::string name;
  double seconds;
  Work work;
};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

}  // namespace plancha
