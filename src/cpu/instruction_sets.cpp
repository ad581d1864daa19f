#include "cpu/instruction_sets.h"

#include "common/intrinsics.h"

#if defined(SC_X86_KERNELS) && !defined(SC_MSVC)
#include <cpuid.h>
#endif
#if defined(SC_BFLOAT16_KERNELS) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(SC_BFLOAT16_KERNELS)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace sparseconv::cpu {
namespace {

using Sets = std::vector<InstructionSet>;

#if defined(SC_X86_KERNELS)

struct Leaf {
  uint32_t eax, ebx, ecx, edx;
};

Leaf cpuid(int leaf, int part = 0) {
#ifdef SC_MSVC
  int words[4];
  __cpuidex(words, leaf, part);
  return {uint32_t(words[0]), uint32_t(words[1]), uint32_t(words[2]), uint32_t(words[3])};
#else
  Leaf found;
  __cpuid_count(leaf, part, found.eax, found.ebx, found.ecx, found.edx);
  return found;
#endif
}

// A bit for each kind of register that the system saves for its threads.
uint32_t saved_registers() {
#ifdef SC_MSVC
  return uint32_t(_xgetbv(0));
#else
  uint32_t low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has_all(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

bool has_avx2() {
  constexpr uint32_t kFmaXgetbvAndAvx = 1 << 12 | 1 << 27 | 1 << 28, kAvx2 = 1 << 5, kYmm = 0x6;
  return cpuid(0).eax >= 7 && has_all(cpuid(1).ecx, kFmaXgetbvAndAvx) &&
         has_all(saved_registers(), kYmm) && has_all(cpuid(7).ebx, kAvx2);
}

// F, DQ, CD, BW and VL, since MSVC cannot be held to the first.
bool has_avx512() {
  constexpr uint32_t kParts = 1 << 16 | 1 << 17 | 1 << 28 | 1 << 30 | 1u << 31, kZmm = 0xE0;
  return has_all(saved_registers(), kZmm) && has_all(cpuid(7).ebx, kParts);
}

#ifdef SC_BFLOAT16_KERNELS
bool may_use_amx() {
  constexpr uint32_t kBf16AndTile = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux lends them on request
  return has_all(cpuid(7).edx, kBf16AndTile) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// `sets` holds AVX-512 alone.
void add_bfloat16_sets(Sets& sets) {
  constexpr uint32_t kAvx512Bf16 = 1 << 5, kGenuineIntel = 0x756E6547;  // its first four letters
  if (cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, kAvx512Bf16)) {
    // On Intel's cores this dot product is slower than the two multiply-adds that it replaces.
    sets.insert(cpuid(0).ebx == kGenuineIntel ? sets.end() : sets.begin(),
                {"avx512bf16", avx512.fp32, avx512.fp64, avx512bf16});
  }
  if (may_use_amx()) sets.insert(sets.begin(), {"amx", avx512.fp32, avx512.fp64, amx});
}
#endif

void add_vector_sets(Sets& sets) {
  if (!has_avx2()) return;
  if (has_avx512()) {
    sets.push_back(avx512);
#ifdef SC_BFLOAT16_KERNELS
    add_bfloat16_sets(sets);
#endif
  }
  sets.push_back(avx2);
}

#elif defined(SC_ARM_KERNELS)

#if defined(SC_BFLOAT16_KERNELS) && defined(__APPLE__)
bool has_bfloat16() {
  int has = 0;
  size_t size = sizeof(has);
  return sysctlbyname("hw.optional.arm.FEAT_BF16", &has, &size, nullptr, 0) == 0 && has;
}
#elif defined(SC_BFLOAT16_KERNELS)
bool has_bfloat16() {
  constexpr unsigned long kBf16 = 1 << 14;  // older C libraries have no name for it
  return getauxval(AT_HWCAP2) & kBf16;
}
#endif

void add_vector_sets(Sets& sets) {
  sets.push_back(neon);
#ifdef SC_BFLOAT16_KERNELS
  // Second, since nothing here tells the cores on which this dot product gains from the others.
  if (has_bfloat16()) sets.push_back({"neonbf16", neon.fp32, neon.fp64, neonbf16});
#endif
}

#else

void add_vector_sets(Sets&) {}

#endif

}  // namespace

const Sets& instruction_sets() {
  static const Sets sets = [] {
    Sets found;
    add_vector_sets(found);
    found.push_back(plain);
    return found;
  }();
  return sets;
}

}  // namespace sparseconv::cpu
