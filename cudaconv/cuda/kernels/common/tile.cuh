// Where tensors and weights lie, and how threads and warps reach them.
//
// A tensor's channels are cut into planes of 8. A vector is one plane at one pixel: one 16-byte unit in bf16,
// two in float32 ("wide"). Channels past the last hold zeros. A tile is a tensor laid out by three strides:
//
//   by case       [case][unit][y][x]    in shared or global memory; a filter tap is a shifted view
//   across cases  [y][x][unit][case]    8 cases of a vector form a tensor-core matrix
//   rows          [case][y][x][unit]    what cuBLAS expects
//   by plane      [unit][case][y][x]    the minibatch's pixels run straight through
//
// Every stage takes any tile in either memory, so a net that outgrows shared memory slows down gradually.
#pragma once

#include "cudaconv/cuda/kernels/common/block.cuh"
#include "cudaconv/ir/element.cuh"

namespace cudaconv::kernels {

inline constexpr int kPrefetchedVectors = 8;  // a line of the cache

template <int Channels, int Height, int Width>
struct Dims {
  static constexpr int channels = Channels;
  static constexpr int height = Height;
  static constexpr int width = Width;
  static constexpr int pixels = Height * Width;
  static constexpr int planes = (Channels + 7) / 8;
  static constexpr int vectors = planes * pixels;
};

template <int Offset>
struct InShared {
  static constexpr bool shared = true;
  static constexpr int offset = Offset;

  template <class B>
  CUDACONV_INLINE static char* base(const B&) {
    return shared_memory() + Offset;
  }
  template <class T, class B>
  CUDACONV_INLINE static T* as(const B& block) {
    return reinterpret_cast<T*>(base(block));
  }
};

// `Beyond` bytes after the address in one of Parameters::slots.
template <int Slot, long long Beyond>
struct InGlobal {
  static constexpr bool shared = false;

  template <class B>
  CUDACONV_INLINE static char* base(const B& block) {
    return block.slots[Slot] + Beyond;
  }
  template <class T, class B>
  CUDACONV_INLINE static T* as(const B& block) {
    return reinterpret_cast<T*>(base(block));
  }
  template <class B>
  CUDACONV_INLINE static long long number(const B& block) {
    return reinterpret_cast<long long>(block.slots[Slot]) + Beyond;
  }
};

#ifdef CUDACONV_FP16
inline constexpr Element kHalf = Element::fp16;
#else
inline constexpr Element kHalf = Element::bf16;
#endif

// Two 16-bit elements in a word.
template <Element>
struct Pair;

template <>
struct Pair<kHalf> {
  CUDACONV_INLINE static Word pack(float low, float high) { return pack_halves(low, high); }
  CUDACONV_INLINE static float low(Word pair) { return low_half(pair); }
  CUDACONV_INLINE static float high(Word pair) { return high_half(pair); }
};

template <Element E>
CUDACONV_INLINE float rounded(float value) {
  if constexpr (E == Element::fp32) {
    return value;
  } else {
    return Pair<E>::low(Pair<E>::pack(value, 0));
  }
}

template <Element E, int N>
CUDACONV_INLINE void store_packed(char* to, const float (&values)[N]) {
  if constexpr (N == 1) {
    *reinterpret_cast<unsigned short*>(to) = static_cast<unsigned short>(Pair<E>::pack(values[0], 0));
  } else {
    Words<N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.at[i] = Pair<E>::pack(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Words<N / 2>*>(to) = pairs;
  }
}

template <Element E, int N>
CUDACONV_INLINE void unpack(const Words<N / 2>& pairs, float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    values[2 * i] = Pair<E>::low(pairs.at[i]);
    values[2 * i + 1] = Pair<E>::high(pairs.at[i]);
  }
}

// `from` is aligned to the lesser of 16 bytes and the whole.
template <int N>
CUDACONV_INLINE void load_floats(const void* from, float* values) {
  const Words<N> words = *static_cast<const Words<N>*>(from);
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = as_float(words.at[i]);
}

template <int N>
CUDACONV_INLINE void store_floats(void* to, const float* values) {
  Words<N> words;
#pragma unroll
  for (int i = 0; i < N; ++i) words.at[i] = as_word(values[i]);
  *static_cast<Words<N>*>(to) = words;
}

// Eight channels (a vector) or two, from channel 8 * plane + within. One that is not `valid` still names a
// real place, so it may be loaded; it is never stored.
struct Spot {
  int item;
  int plane;
  int pixel;
  int within = 0;
  bool valid = true;
  int staged = 0;  // its vector in the ring of a Staged tile

  [[nodiscard]] CUDACONV_INLINE int channel() const { return plane * 8 + within; }
};

template <class Shape, Element E, class Place, long long CaseStride, long long UnitStride, int PixelStride>
struct Tile : Shape, Place {
  static constexpr Element type = E;
  static constexpr bool wide = bytes_of(E) == 4;
  static constexpr bool by_plane =
      !Place::shared && CaseStride == Shape::pixels * PixelStride && UnitStride > CaseStride;
  static constexpr int vector_bytes = 8 * bytes_of(E);
  static constexpr long long case_stride = CaseStride;
  static constexpr long long unit_stride = UnitStride;

  template <class B>
  CUDACONV_INLINE static char* of_case(const B& block, int item) {
    return Place::base(block) + item * CaseStride;
  }

  using Offset =
      typename Choice<(Shape::planes * (wide ? 2 : 1) * UnitStride < (1LL << 31)), int, long long>::Type;
  CUDACONV_INLINE static Offset unit(int index, int pixel) {
    return index * static_cast<Offset>(UnitStride) + pixel * PixelStride;
  }

  template <class B>
  CUDACONV_INLINE static char* address(const B& block, const Spot& at) {
    // Spots share pixels or planes, and in this form their addresses are single sums of shared parts.
    if constexpr (!Place::shared && !wide)
      return of_case(block, at.item) + (at.pixel * PixelStride + at.within * 2) + at.plane * UnitStride;
    return of_case(block, at.item) +
           (wide ? unit(2 * at.plane + over(at.within, 4), at.pixel) + modulo(at.within, 4) * 4
                 : unit(at.plane, at.pixel) + at.within * 2);
  }

  // Asks the L2 cache for kPrefetchedVectors vectors.
  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    if constexpr (!Place::shared) kernels::prefetch(address(block, at));
  }

  template <int N = 4, class B>
  CUDACONV_INLINE static Words<N>& words(const B& block, const Spot& at) {
    static_assert(!wide);
    return *reinterpret_cast<Words<N>*>(address(block, at));
  }

  // From a copy of a vector.
  template <int N>
  CUDACONV_INLINE static void read(const char* vector, int within, float (&values)[N]) {
    unpack<E>(*reinterpret_cast<const Words<N / 2>*>(vector + within * 2), values);
  }

  // Zeros unless `present`. In shared memory that is a choice of address, which needs no branch.
  template <int N>
  CUDACONV_INLINE static Words<N> words_at(const char* from, bool present) {
    if constexpr (Place::shared) return *reinterpret_cast<const Words<N>*>(present ? from : shared_memory());
    Words<N> words{};
    if (present) words = *reinterpret_cast<const Words<N>*>(from);
    return words;
  }

  template <class B>
  CUDACONV_INLINE static Words<4> words_if(const B& block, const Spot& at, bool present) {
    return words_at<4>(address(block, at), present);
  }

  template <int N, class B>
  CUDACONV_INLINE static void load(const B& block, const Spot& at, float (&values)[N], bool present = true) {
    const char* from = address(block, at);
    if constexpr (wide) {
      constexpr int width = least(N, 4);
#pragma unroll
      for (int half = 0; half < N / width; ++half) {
        const Words<width> words = words_at<width>(from + half * UnitStride, present);
#pragma unroll
        for (int i = 0; i < width; ++i) values[half * 4 + i] = as_float(words.at[i]);
      }
    } else {
      unpack<E>(words_at<N / 2>(from, present), values);
    }
  }

  template <class B>
  CUDACONV_INLINE static float element(const B& block, int item, int channel, int pixel) {
    const char* from = address(block, Spot{item, over(channel, 8), pixel, modulo(channel, 8)});
    if constexpr (wide) {
      return *reinterpret_cast<const float*>(from);
    } else {
      return Pair<E>::low(*reinterpret_cast<const unsigned short*>(from));
    }
  }

  template <int N, class B>
  CUDACONV_INLINE static void store(const B& block, const Spot& at, const float (&given)[N]) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = Shape::channels % 8 == 0 || at.channel() + i < Shape::channels ? given[i] : 0.0F;
    }
    char* to = address(block, at);
    if constexpr (Place::shared && !wide && N == 2) {
      store_shared_if(at.valid, Place::offset + unit(0, at.pixel) + at.within * 2 + unit(at.plane, 0),
                      Pair<E>::pack(values[0], values[1]));
    } else if constexpr (!wide && N == 2) {
      store_if(at.valid, to, Pair<E>::pack(values[0], values[1]));
    } else if (!at.valid) {
      return;
    } else if constexpr (wide) {
      store_floats<least(N, 4)>(to, values);
      if constexpr (N == 8) store_floats<4>(to + UnitStride, values + 4);
    } else {
      store_packed<E>(to, values);
    }
  }
};

}  // namespace cudaconv::kernels
