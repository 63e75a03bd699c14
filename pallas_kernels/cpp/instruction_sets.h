// Which kernels this processor can run, and which arithmetic each matmul gets.
// The build defines HAS_name for each instruction set that it has compiled.
#pragma once

#include <string_view>
#include <vector>

#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace flashjax {

#define DECLARE(name)                       \
  namespace name {                          \
  extern const Kernels kKernels;            \
  extern const Arithmetic kInt8, kBfloat16; \
  }
DECLARE(portable)
DECLARE(neon)
DECLARE(avx2)
DECLARE(avx_vnni)
DECLARE(avx512)
DECLARE(avx512_vnni)
DECLARE(amx)
#undef DECLARE

struct InstructionSet {
  std::string_view name;
  const Kernels* kernels;
  const Arithmetic* int8;
  const Arithmetic* bfloat16 = nullptr;   // Where it is faster than float32,
  int bfloat16_from = 0;                  // from this many tokens,
  int bfloat16_over_int8_from = 1 << 30;  // and faster than int8.

  // A weight has been repacked only to be rounded.
  const Arithmetic& choose(Format format, int tokens, bool rounds) const {
    if (format == Format::kInt8Rows || (rounds && format == Format::kMxfp4))
      return bfloat16 && tokens >= bfloat16_over_int8_from ? *bfloat16 : *int8;
    const bool pays = rounds && bfloat16 && format != Format::kFloat32 && tokens >= bfloat16_from;
    return pays ? *bfloat16 : *kernels->float32;
  }
};

inline Choice choice_of(const InstructionSet& set, bool rounds) {
  return [&set, rounds](Format format, int tokens) -> const Arithmetic& {
    return set.choose(format, tokens, rounds);
  };
}

#ifdef __x86_64__
// Not every compiler knows the newer features by name.
inline bool cpuid_7_has(int subleaf, char register_name, int bit) {
  unsigned all[4] = {};
  __get_cpuid_count(7, subleaf, all, all + 1, all + 2, all + 3);
  return all[register_name - 'a'] >> bit & 1;
}

inline bool may_use_amx() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return cpuid_7_has(0, 'd', 22) && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

inline std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> sets = {{"portable", &portable::kKernels, &portable::kInt8}};
#ifdef HAS_neon
#ifdef __linux__
  constexpr int kDotProducts = 1 << 20;  // Every Apple processor has them.
  if (!(getauxval(AT_HWCAP) & kDotProducts)) return sets;
#endif
  sets.push_back({"neon", &portable::kKernels, &neon::kInt8});
#endif
#ifdef HAS_avx2
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back({"avx2", &avx2::kKernels, &avx2::kInt8});
#endif
#ifdef HAS_avx_vnni
  if (cpuid_7_has(1, 'a', 4)) sets.push_back({"avx_vnni", &avx2::kKernels, &avx_vnni::kInt8});
#endif
#ifdef HAS_avx512
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vl")) return sets;
  sets.push_back({"avx512", &avx512::kKernels, &avx512::kInt8});
  if (!__builtin_cpu_supports("avx512vnni")) return sets;
  sets.push_back({"avx512_vnni", &avx512::kKernels, &avx512_vnni::kInt8});
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back({"avx512_bf16", &avx512::kKernels, &avx512_vnni::kInt8, &avx512::kBfloat16});
  // Intel's bfloat16 vectors gain only a tenth over float32 for many tokens.
  if (!__builtin_cpu_is("amd")) std::swap(sets.back(), sets[sets.size() - 2]);
#endif
#ifdef HAS_amx
  if (may_use_amx())
    sets.push_back({"amx", &avx512::kKernels, &avx512_vnni::kInt8, &amx::kBfloat16, 8, 20});
#endif
  return sets;
}

// Slowest first.
inline const std::vector<InstructionSet>& instruction_sets() {
  static const auto sets = find_instruction_sets();
  return sets;
}

}  // namespace flashjax
