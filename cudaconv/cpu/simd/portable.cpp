#include "cudaconv/cpu/simd/prelude.h"
#include "cudaconv/cpu/simd/table.h"

namespace cudaconv::cpu {
namespace {

#ifdef __GNUC__
// Becomes SSE2, NEON or whatever else every processor of the target has.
using Lanes = float __attribute__((vector_size(16)));
using Bits = unsigned __attribute__((vector_size(16)));
#else
using Lanes = float;
using Bits = unsigned;
#endif

struct Portable {
  using V = Portable;
  static constexpr Index kLanes = sizeof(Lanes) / sizeof(float);
  static constexpr std::array<int, 2> kTileRows{4, 4};

  Lanes lanes;

  static V all(float x) { return {x - Lanes{}}; }
  static V load(const float* from) { return load(from, kLanes); }
  static V load(const float* from, Index count) {
    V vector{};
    if (count == kLanes) {
      std::memcpy(&vector.lanes, from, sizeof(Lanes));
    } else {
      std::memcpy(&vector.lanes, from, count * sizeof(float));
    }
    return vector;
  }
  void store(float* to) const { std::memcpy(to, &lanes, sizeof(Lanes)); }
  void store(float* to, Index count) const {
    if (count == kLanes) {
      store(to);
    } else {
      std::copy_n(std::bit_cast<std::array<float, kLanes>>(lanes).data(), count, to);
    }
  }

  V operator+(V other) const { return {lanes + other.lanes}; }
  V operator-(V other) const { return {lanes - other.lanes}; }
  V operator*(V other) const { return {lanes * other.lanes}; }
  V operator/(V other) const { return {lanes / other.lanes}; }
  [[nodiscard]] V root() const {
    auto values = std::bit_cast<std::array<float, kLanes>>(lanes);
    for (float& value : values) value = std::sqrt(value);
    return load(values.data());
  }
  [[nodiscard]] float total() const {
    float sum = 0;
    for (const float value : std::bit_cast<std::array<float, kLanes>>(lanes)) sum += value;
    return sum;
  }
  static V fused(V a, V b, V c) { return a * b + c; }

  static V if_less(V a, V b, V yes, V no) { return {a.lanes < b.lanes ? yes.lanes : no.lanes}; }
  static V if_equal(V a, V b, V yes, V no) { return {a.lanes == b.lanes ? yes.lanes : no.lanes}; }
  static V clamped(V x, V low, V high) { return if_less(x, low, low, if_less(high, x, high, x)); }
  static V larger(V a, V b) { return if_equal(b, b, if_less(a, b, b, a), b); }

  // Floats from 2^23 up count in ones, so there the low bits are the number itself.
  static V power_of_two(V n) {
    return {std::bit_cast<Lanes>(std::bit_cast<Bits>((n + all(0x1p23F + 127)).lanes) << 23U)};
  }
  static V exponent(V x) {
    const Bits field = std::bit_cast<Bits>(x.lanes) >> 23U;
    return V{std::bit_cast<Lanes>(field | std::bit_cast<unsigned>(0x1p23F))} - all(0x1p23F + 127);
  }
};

}  // namespace

constinit const Kernels kPortableKernels = simd::table<Portable>("portable");

}  // namespace cudaconv::cpu
