// The 16-bit float types, as storage. Conversions round to the nearest even and have no branches,
// so that loops over them vectorise on any instruction set.
#pragma once

#include <cstdint>
#include <cstring>

namespace sparseconv {

template <class To, class From>
To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

constexpr uint32_t kFloatInfinity = 0x7F800000, kFloatMagnitude = 0x7FFFFFFF;

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  explicit BFloat16(float value) {
    const uint32_t wide = bits_as<uint32_t>(value);
    const uint32_t rounded = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
    bits = uint16_t(value != value ? 0x7FC0 : rounded);
  }

  operator float() const { return bits_as<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;

  explicit Float16(float value) {
    const uint32_t wide = bits_as<uint32_t>(value), magnitude = wide & kFloatMagnitude;
    const uint32_t normal = (magnitude - (kBiasGap << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Adding a half leaves the subnormal's rounded digits at the end of the float's own.
    const uint32_t subnormal =
        bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5f) - bits_as<uint32_t>(0.5f);
    const uint32_t finite = magnitude < bits_as<uint32_t>(0x1p-14f) ? subnormal : normal;
    const uint32_t other = magnitude > kFloatInfinity ? kInfinity | 0x200 : kInfinity;
    bits =
        uint16_t(wide >> 16 & 0x8000) | (magnitude < bits_as<uint32_t>(0x1p16f) ? finite : other);
  }

  operator float() const {
    const uint32_t magnitude = bits & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + (kBiasGap << 23);
    const uint32_t finite =
        magnitude < 0x400 ? bits_as<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f) : normal;
    const uint32_t wide = magnitude < kInfinity ? finite : normal | kFloatInfinity;
    return bits_as<float>(uint32_t(bits & 0x8000) << 16 | wide);
  }

 private:
  static constexpr uint32_t kBiasGap = 127 - 15, kInfinity = 0x7C00;
};

}  // namespace sparseconv
