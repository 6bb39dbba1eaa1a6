// What happens to a stage's results while they are still in registers: a list of element-wise links, with
// stores between them. Bias, neurons, dropout, sums and their gradients never need a pass of their own.
//
// A link maps M spots of N channels at once, so that all its loads are in flight before any store.
#pragma once

#include "cudaconv/cuda/kernels/tile.cuh"
#include "nvmatrix/random.cuh"

namespace cudaconv::kernels {

template <class... Links>
struct Then {
  // Then `words` may be used, which skips the trip through float32.
  static constexpr bool only_stores_bf16 = (Links::stores_bf16 && ...);
  static constexpr bool stores_globally = (Links::stores_globally || ...);

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
    (Links::apply(block, at, values), ...);
  }

  template <int N, class B>
  CUDACONV_INLINE static void words(const B& block, const Spot& at, const Words<N>& cell) {
    (Links::words(block, at, cell), ...);
  }

  // Asks the L2 cache for what the links will read there.
  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    (Links::prefetch(block, at), ...);
  }
};

template <class To>
struct Store {
  static constexpr bool stores_bf16 = !To::wide;
  static constexpr bool stores_globally = !To::shared;

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      if (at[m].valid) To::store(block, at[m], values[m]);
    }
  }

  template <int N, class B>
  CUDACONV_INLINE static void words(const B& block, const Spot& at, const Words<N>& cell) {
    if (at.valid) To::template words<N>(block, at) = cell;
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}
};

// A link that Self defines by `map(block, spot, values)`.
template <class Self>
struct Link {
  static constexpr bool stores_bf16 = false;
  static constexpr bool stores_globally = false;

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; ++m) Self::map(block, at[m], values[m]);
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}
};

// A link that Self defines by `combine(value, other)`, with `other` from the same place in S::Other.
template <class Self, class S>
struct Combining : Link<Combining<Self, S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float others[N];
    S::Other::load(block, at, others);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = Self::combine(values[i], others[i]);
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    kernels::prefetch(S::Other::address(block, at));
  }
};

template <class S>
struct AddScaled : Combining<AddScaled<S>, S> {
  CUDACONV_INLINE static float combine(float value, float other) { return value + S::factor * other; }
};

template <class S>
struct TimesPower : Combining<TimesPower<S>, S> {
  CUDACONV_INLINE static float combine(float value, float other) {
    if constexpr (S::exponent == 1) return value * other;
    if constexpr (S::exponent == -1) return quotient(value, other);
    return value * power(other, S::exponent);
  }
};

template <class S>
struct Larger : Combining<Larger<S>, S> {
  CUDACONV_INLINE static float combine(float value, float other) { return larger(value, other); }
};

// Keeps the values where S::Other equals S::Maximum.
template <class S>
struct WhereEqual : Link<WhereEqual<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float others[N];
    float maxima[N];
    S::Other::load(block, at, others);
    S::Maximum::load(block, at, maxima);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = others[i] == maxima[i] ? values[i] : 0.0F;
  }
};

template <class S>
struct AddBias : Link<AddBias<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    constexpr int channels = S::Shape::channels;
    const float* row = S::Weights::template as<float>(block) + (S::per_pixel ? at.pixel * channels : 0);
    float biases[N];
    // Every parameter is padded to 64 floats, so a last, partial cell may be read whole.
    if constexpr (!S::per_pixel || channels % 8 == 0) {
      load_floats<N>(row + at.channel(), biases);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) biases[i] = row[least(at.channel() + i, channels - 1)];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += biases[i];
  }
};

// Serves the gradient too: drawing the mask again is cheaper than keeping it.
template <class S>
struct Mask : Link<Mask<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    const nvmatrix::RandomSequence draws(block.seed, block.step, S::stream, block.draw_item(at.item));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool kept = draws.bits((at.channel() + i) * S::Shape::pixels + at.pixel) >> 8U >= S::threshold;
      values[i] = kept ? values[i] : 0.0F;
    }
  }
};

// Copies into the batch's results, by original index from column S::column of S::row_width.
template <class S>
struct Emit : Link<Emit<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float* row = block.results + block.row(at.item) * S::row_width + S::column;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int channel = at.channel() + i;
      if (at.valid && channel < S::Shape::channels) row[channel * S::Shape::pixels + at.pixel] = values[i];
    }
  }
};

// A thread's share of `PerPlane` tasks in each plane of each case, of which it takes `Together` at a time.
// With `PairPlanes`, neighbouring lanes take neighbouring planes. Planes lie an odd number of units apart, so
// reading every second pixel then meets no bank conflict.
template <class B, int Planes, int PerPlane, bool PairPlanes, int Together = 1>
struct Tasks {
  static constexpr int pairing = PairPlanes && Planes % 2 == 0 ? 2 : 1;
  static constexpr int together =
      B::sweeps ? Together : least(Together, ceil_div(Planes* PerPlane, B::workers));
  static constexpr bool come_out_even = !B::sweeps && Planes * PerPlane % (together * B::workers) == 0;

  int first = B::worker();
  int end = Planes * PerPlane;
  int step = together * B::workers;
  const B& block;

  CUDACONV_INLINE explicit Tasks(const B& given) : block(given) {
    if constexpr (B::sweeps) {
      first += block.split() * step;
      end = block.arguments.cases * PerPlane;
      step *= B::splits;
    }
  }

  // Its `pixel` counts the tasks of a plane.
  [[nodiscard]] CUDACONV_INLINE Spot spot(int task) const {
    if constexpr (B::sweeps) return {over(task, PerPlane), block.plane(), modulo(task, PerPlane)};
    return {block.item, over(task, pairing * PerPlane) * pairing + modulo(task, pairing),
            modulo(over(task, pairing), PerPlane)};
  }
};

// Calls value_of(spot, y, x, values) for every cell of S::Shape, S::unroll at a time, then S::Next.
template <class S, bool PairPlanes = false, class B, class F>
CUDACONV_INLINE void for_each_cell(const B& block, F value_of) {
  using Shape = typename S::Shape;
  using Cells = Tasks<B, Shape::planes, Shape::pixels, PairPlanes, S::unroll>;
  const Cells cells(block);
#pragma unroll 1
  for (int first = cells.first; first < cells.end; first += cells.step) {
    Spot at[Cells::together];
    float values[Cells::together][8];
#pragma unroll
    for (int m = 0; m < Cells::together; ++m) {
      const int wanted = first + m * B::workers;
      const bool valid = m == 0 || Cells::come_out_even || wanted < cells.end;
      at[m] = cells.spot(valid ? wanted : first);
      at[m].valid = valid;
      value_of(at[m], over(at[m].pixel, Shape::width), modulo(at[m].pixel, Shape::width), values[m]);
    }
    S::Next::apply(block, at, values);
  }
}

// Starts a list of links that could not join the stage that made its input.
template <class S, class B>
CUDACONV_INLINE void copy(const B& block) {
  for_each_cell<S>(block,
                   [&](const Spot& at, int, int, float (&values)[8]) { S::In::load(block, at, values); });
}

}  // namespace cudaconv::kernels
