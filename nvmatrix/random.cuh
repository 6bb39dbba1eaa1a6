// Counter-based random numbers. The host and the kernels both compile this file, so every device draws
// the same values, and resuming needs no generator state.
#pragma once

#ifdef __CUDACC__
#define NVMATRIX_ANYWHERE __host__ __device__ __forceinline__
#else
#define NVMATRIX_ANYWHERE inline
#endif

namespace nvmatrix {

// The finaliser of SplitMix64.
NVMATRIX_ANYWHERE unsigned long long scramble64(unsigned long long x) {
  x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27U)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31U);
}

// The finaliser of MurmurHash3.
NVMATRIX_ANYWHERE unsigned scramble32(unsigned x) {
  x = (x ^ (x >> 16U)) * 0x85EBCA6BU;
  x = (x ^ (x >> 13U)) * 0xC2B2AE35U;
  return x ^ (x >> 16U);
}

// 2^32 independent draws. The costly mixing happens once for the sequence, not once for each draw.
class RandomSequence {
 public:
  // `stream` tells the users of one seed apart, and `item` is a case's place in its minibatch.
  NVMATRIX_ANYWHERE RandomSequence(unsigned long long seed, unsigned long long step, unsigned stream,
                                   unsigned item)
      : key_(scramble64(scramble64(scramble64(seed + 0x9E3779B97F4A7C15ULL) + step) +
                        ((static_cast<unsigned long long>(stream) << 32U) | item))) {}

  [[nodiscard]] NVMATRIX_ANYWHERE unsigned bits(unsigned index) const {
    return scramble32(scramble32(index + static_cast<unsigned>(key_)) ^ static_cast<unsigned>(key_ >> 32U));
  }

  // In [0, 1), a multiple of 2^-24.
  [[nodiscard]] NVMATRIX_ANYWHERE float uniform(unsigned index) const {
    return static_cast<float>(bits(index) >> 8U) * 0x1p-24F;
  }

  // In [0, count).
  [[nodiscard]] NVMATRIX_ANYWHERE unsigned below(unsigned index, unsigned count) const {
    return static_cast<unsigned>((static_cast<unsigned long long>(bits(index)) * count) >> 32U);
  }

  // Element `index` of a random permutation of [0, count): a Feistel network over the next power of four,
  // applied again until it lands inside the range.
  [[nodiscard]] NVMATRIX_ANYWHERE unsigned permuted(unsigned index, unsigned count) const {
    unsigned half = 1;
    while ((1ULL << (2 * half)) < count) ++half;
    const unsigned mask = (1U << half) - 1;
    while (true) {
#ifdef __CUDACC__
#pragma unroll 1
#endif
      for (unsigned round = 0; round < 6; ++round) {
        const unsigned low = index & mask;
        index = (low << half) | ((index >> half) ^ (bits((round << 16U) | low) & mask));
      }
      if (index < count) return index;
    }
  }

 private:
  unsigned long long key_;
};

}  // namespace nvmatrix
