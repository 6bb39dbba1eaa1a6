// What happens to a stage's results while they are still in registers: a list of element-wise ops, with
// stores between them. Bias, neurons, dropout, sums and their gradients never need a pass of their own.
//
// An op maps M spots of N channels at once, so that all its loads are in flight before any store.
#pragma once

#include "cudaconv/cuda/kernels/common/tile.cuh"
#include "nvmatrix/random.cuh"

namespace cudaconv::kernels {

template <class... Ops>
struct Fused {
  // Then `words` may be used, which skips the trip through float32.
  static constexpr bool only_stores_halves = (Ops::stores_halves && ...);
  static constexpr bool stores_globally = (Ops::stores_globally || ...);

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
    (Ops::apply(block, at, values), ...);
  }

  template <int N, class B>
  CUDACONV_INLINE static void words(const B& block, const Spot& at, const Words<N>& vector) {
    (Ops::words(block, at, vector), ...);
  }

  // Asks the L2 cache for what the ops will read there.
  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    (Ops::prefetch(block, at), ...);
  }
};

template <class To>
struct Store {
  static constexpr bool stores_halves = To::type == kHalf;
  static constexpr bool stores_globally = !To::shared;

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; ++m) To::store(block, at[m], values[m]);
  }

  template <int N, class B>
  CUDACONV_INLINE static void words(const B& block, const Spot& at, const Words<N>& vector) {
    if (at.valid) To::template words<N>(block, at) = vector;
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}
};

// An op that Self defines by `map(block, spot, values)`.
template <class Self>
struct EpilogueOp {
  static constexpr bool stores_halves = false;
  static constexpr bool stores_globally = false;

  template <int M, int N, class B>
  CUDACONV_INLINE static void apply(const B& block, const Spot (&at)[M], float (&values)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; ++m) Self::map(block, at[m], values[m]);
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B&, const Spot&) {}
};

// An op that Self defines by `combine(value, other)`, with `other` from the same place in S::Other.
template <class Self, class S>
struct Combining : EpilogueOp<Combining<Self, S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float others[N];
    S::Other::load(block, at, others);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = Self::combine(values[i], others[i]);
  }

  template <class B>
  CUDACONV_INLINE static void prefetch(const B& block, const Spot& at) {
    S::Other::prefetch(block, at);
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
struct RaisedTo : EpilogueOp<RaisedTo<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B&, const Spot&, float (&values)[N]) {
#pragma unroll
    for (float& value : values) value = power(value, S::exponent);
  }
};

template <class S>
struct Larger : Combining<Larger<S>, S> {
  CUDACONV_INLINE static float combine(float value, float other) { return larger(value, other); }
};

// Keeps the values where S::Other equals S::Maximum.
template <class S>
struct WhereEqual : EpilogueOp<WhereEqual<S>> {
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
struct AddBias : EpilogueOp<AddBias<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    constexpr int channels = S::Shape::channels;
    const float* row = S::Weights::template as<float>(block) + (S::per_pixel ? at.pixel * channels : 0);
    float biases[N];
    // Every parameter is padded to 64 floats, so a last, partial vector may be read whole.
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

template <class S>
struct TimesScale : EpilogueOp<TimesScale<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float scales[N];
    load_floats<N>(S::Weights::template as<float>(block) + at.channel(), scales);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= scales[i];
  }
};

template <class S>
struct TimesNumber : EpilogueOp<TimesNumber<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot&, float (&values)[N]) {
#pragma unroll
    for (float& value : values) value *= as_float(static_cast<Word>(S::Bits::number(block)));
  }
};

// Serves the gradient too: drawing the mask again is cheaper than keeping it.
template <class S>
struct Mask : EpilogueOp<Mask<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    const nvmatrix::RandomSequence draws(block.pass.seed, block.step(),
                                         static_cast<unsigned>(S::Stream::number(block)),
                                         block.draw_item(at.item));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int index = S::whole_cases ? 0 : (at.channel() + i) * S::Shape::pixels + at.pixel;
      const bool kept = draws.bits(index) >> 8U >= static_cast<Word>(S::Threshold::number(block));
      values[i] = kept ? values[i] : 0.0F;
    }
  }
};

// Copies into the batch's results, by original index from column S::column of S::row_width.
template <class S>
struct Emit : EpilogueOp<Emit<S>> {
  template <int N, class B>
  CUDACONV_INLINE static void map(const B& block, const Spot& at, float (&values)[N]) {
    float* row = block.pass.results + block.row(at.item) * S::row_width + S::column;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int channel = at.channel() + i;
      store_if(at.valid && channel < S::Shape::channels, row + channel * S::Shape::pixels + at.pixel,
               as_word(values[i]));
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
      B::grid_stride ? Together : least(Together, ceil_div(Planes* PerPlane, B::workers));
  static constexpr bool come_out_even = !B::grid_stride && Planes * PerPlane % (together * B::workers) == 0;

  int first = B::worker();
  int end = Planes * PerPlane;
  int step = together * B::workers;
  const B& block;

  CUDACONV_INLINE explicit Tasks(const B& given) : block(given) {
    if constexpr (B::grid_stride) {
      constexpr int run = ceil_div(ceil_div(B::minibatch * PerPlane, together * B::workers), B::splits) *
                          together * B::workers;
      first += block.split() * run;
      end = least((block.split() + 1) * run, block.arguments.cases * PerPlane);
    }
  }

  // Its `pixel` counts the tasks of a plane.
  [[nodiscard]] CUDACONV_INLINE Spot spot(int task) const {
    if constexpr (B::grid_stride) return {over(task, PerPlane), block.plane(), modulo(task, PerPlane)};
    return {block.item, over(task, pairing * PerPlane) * pairing + modulo(task, pairing),
            modulo(over(task, pairing), PerPlane)};
  }
};

// Calls value_of(spot, y, x, values) for every vector of S::Shape, S::unroll at a time, then S::Epilogue.
template <class S, bool PairPlanes = false, class B, class F>
CUDACONV_INLINE void for_each_vector(const B& block, F value_of) {
  using Shape = typename S::Shape;
  using Vectors = Tasks<B, Shape::planes, Shape::pixels, PairPlanes, S::unroll>;
  const Vectors vectors(block);
#pragma unroll 1
  for (int first = vectors.first; first < vectors.end; first += vectors.step) {
    Spot at[Vectors::together];
    float values[Vectors::together][8];
#pragma unroll
    for (int m = 0; m < Vectors::together; ++m) {
      const int wanted = first + m * B::workers;
      const bool valid = m == 0 || Vectors::come_out_even || wanted < vectors.end;
      at[m] = vectors.spot(valid ? wanted : first);
      at[m].valid = valid;
      value_of(at[m], over(at[m].pixel, Shape::width), modulo(at[m].pixel, Shape::width), values[m]);
    }
    S::Epilogue::apply(block, at, values);
  }
}

// Starts an epilogue that could not join the stage that made its input.
template <class S, class B>
CUDACONV_INLINE void copy(const B& block) {
  using Shape = typename S::Shape;
  // A thread's vectors lie in one plane, so that they share the loads of a norm's coefficients.
  constexpr int together = least(S::unroll, ceil_div(Shape::vectors, B::workers));
  if constexpr (!B::grid_stride && together > 1 && Shape::pixels % (8 * together) == 0) {
    const Tasks<B, Shape::planes, Shape::pixels / together, false> tasks(block);
#pragma unroll 1
    for (int task = tasks.first; task < tasks.end; task += tasks.step) {
      Spot at[together];
      float values[together][8];
#pragma unroll
      for (int m = 0; m < together; ++m) {
        at[m] = tasks.spot(task);
        at[m].pixel += m * (Shape::pixels / together);
        S::In::load(block, at[m], values[m]);
      }
      S::Epilogue::apply(block, at, values);
    }
  } else {
    for_each_vector<S>(block,
                       [&](const Spot& at, int, int, float (&values)[8]) { S::In::load(block, at, values); });
  }
}

}  // namespace cudaconv::kernels
