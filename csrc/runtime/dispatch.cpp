#include "runtime/dispatch.h"

#include <span>
#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace plancha {

// clang-format off
namespace avx512vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace i8mm { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

namespace {

#if defined(__x86_64__)
void add_tuned_kernels(std::vector<const Kernels*>& usable) {
  // Every CPU with AVX2 and FMA also has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512vnni::kKernels);
    usable.push_back(&avx512::kKernels);
  }
  constexpr unsigned kAvxVnni = 1 << 4;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (features & kAvxVnni) usable.push_back(&avxvnni::kKernels);
  usable.push_back(&avx2::kKernels);
}
#elif defined(__aarch64__)
void add_tuned_kernels(std::vector<const Kernels*>& usable) {
#ifdef __APPLE__
  const auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    sysctlbyname(feature, &value, &size, nullptr, 0);
    return value != 0;
  };
  const bool has_dot_product = has("hw.optional.arm.FEAT_DotProd");
  const bool has_i8mm = has("hw.optional.arm.FEAT_I8MM");
#else
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool has_i8mm = getauxval(AT_HWCAP2) & kI8mm;
#endif
  if (has_dot_product && has_i8mm) usable.push_back(&i8mm::kKernels);
  if (has_dot_product) usable.push_back(&neon::kKernels);
}
#else
void add_tuned_kernels(std::vector<const Kernels*>&) {}
#endif

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
  add_tuned_kernels(usable);
  usable.push_back(&portable::kKernels);
  return usable;
}

const Kernels& find_kernels(std::string_view instruction_set) {
  for (const Kernels* kernels : usable_kernels())
    if (kernels->name == instruction_set) return *kernels;
  throw std::invalid_argument("this CPU cannot run " + std::string(instruction_set) + " kernels");
}

const WeightFormat& find_format(const Kernels& kernels, std::string_view name) {
  for (const WeightFormat& format : std::span(kernels.formats, kernels.format_count))
    if (format.name == name) return format;
  throw std::invalid_argument("no kernel for weights in " + std::string(name));
}

const KvFormat& find_kv_format(const Kernels& kernels, std::string_view name) {
  for (const KvFormat& format : std::span(kernels.kv_formats, kernels.kv_format_count))
    if (format.name == name) return format;
  throw std::invalid_argument("no kernel for a KV cache in " + std::string(name));
}

const RowOp& find_row_op(const Kernels& kernels, std::string_view name) {
  for (const RowOp& op : std::span(kernels.row_ops, kernels.row_op_count))
    if (op.name == name) return op;
  throw std::invalid_argument("no kernel for the op " + std::string(name));
}

}  // namespace plancha
