// A convolution's weight gradient over the minibatch. A block takes S::filter_tiles x S::stack_tiles
// tiles of the weights, each for one warp or one warpgroup, and one of S::splits shares of the bands, where
// a band is S::band rows of one image. It streams just the planes that it needs through S::depth buffers of
// S::bands_per_round bands.
#pragma once

#include "cudaconv/cuda/kernels/common/fetch.cuh"
#include "cudaconv/cuda/kernels/convolution/filter_sums.cuh"
#include "cudaconv/cuda/kernels/convolution/warpgroup_sums.cuh"

namespace cudaconv::kernels {

// The bands of one block. In its buffer, a band is the gradient's planes and then the input's, without gaps.
// Each has its own zeros before it, so that a lane's places are the same in every buffer.
template <class S, class B>
struct Bands {
  using In = typename S::In;
  using G = typename S::Gradient;
  using Buffers = Ring<0, S::depth>;
  static constexpr int gradient_planes = S::filter_tiles * S::planes;
  static constexpr int pieces = gradient_planes + S::input_planes;
  static constexpr int per_case = ceil_div(G::height, S::band);
  static constexpr int gradient_bytes = S::band * G::width * 16;  // of a plane, as is the next
  static constexpr int input_bytes = S::input_rows * In::width * 16;
  static constexpr int band_bytes = gradient_planes * gradient_bytes + S::input_planes * input_bytes;
  static constexpr int block_stacks = S::stack_tiles * S::stacks;
  static constexpr int stack_blocks = ceil_div(FilterSums<S>::all_stacks, block_stacks);
  static constexpr int weight_blocks = stack_blocks * ceil_div(G::planes, gradient_planes);

  const B& block;
  int split;
  int first_stack;
  int first_plane;
  int first_input_plane;
  int begin;
  int end;

  CUDACONV_INLINE Bands(const B& given, int own_block)
      : block(given),
        split(over(own_block, weight_blocks)),
        first_stack(modulo(own_block, stack_blocks) * block_stacks),
        first_plane(over(modulo(own_block, weight_blocks), stack_blocks) * gradient_planes),
        first_input_plane(group_plane<S>(first_plane) + over(first_stack, S::X::size)),
        begin(start_of(split)),
        end(start_of(split + 1)) {}

  [[nodiscard]] CUDACONV_INLINE int start_of(int share) const {
    return static_cast<int>(static_cast<long long>(block.arguments.cases) * per_case * share / S::splits);
  }
  CUDACONV_INLINE static int top(int band) { return modulo(band, per_case) * S::band; }
  CUDACONV_INLINE static int rows(int band) {
    return G::height % S::band == 0 ? S::band : least(S::band, G::height - top(band));
  }
  CUDACONV_INLINE static int input_top(int band) {
    return clamped(S::Y::input(top(band), 0), In::height - S::input_rows + 1);
  }
  CUDACONV_INLINE static int buffer(int round, int index) {
    return kFirstBuffer + kZeroBytes +
           (Buffers::slot(round) * S::bands_per_round + index) * (kZeroBytes + band_bytes);
  }
  CUDACONV_INLINE static void write_zeros() {
    constexpr int vectors = kZeroBytes / 16;
#pragma unroll 1
    for (int i = thread_index(); i < S::depth * S::bands_per_round * vectors; i += B::threads)
      store_vector(buffer(0, over(i, vectors)) - kZeroBytes + modulo(i, vectors) * 16, {});
  }
  [[nodiscard]] CUDACONV_INLINE int first(int round) const { return begin + round * S::bands_per_round; }
  [[nodiscard]] CUDACONV_INLINE int count(int round) const {
    return least(S::bands_per_round, end - first(round));
  }

  // Calls copy(to, from, bytes) for a warp's share of the round's planes. The last plane stands in for any
  // after it.
  template <class F>
  CUDACONV_INLINE void for_each_piece(int round, int warp, int warps, F copy) const {
#pragma unroll 1
    for (int i = warp; i < count(round) * pieces; i += warps) {
      const int band = first(round) + over(i, pieces);
      const int item = over(band, per_case);
      const int piece = modulo(i, pieces);
      const int input = piece - gradient_planes;
      const int to =
          input < 0 ? piece * gradient_bytes : gradient_planes * gradient_bytes + input * input_bytes;
      const char* from =
          input < 0 ? G::of_case(block, item) +
                          G::unit(least(first_plane + piece, G::planes - 1), top(band) * G::width)
                    : In::of_case(block, item) + In::unit(least(first_input_plane + input, In::planes - 1),
                                                          input_top(band) * In::width);
      copy(buffer(round, over(i, pieces)) + to, from, input < 0 ? rows(band) * G::width * 16 : input_bytes);
    }
  }

  // Where there are no producer warps, every thread copies.
  using GradientRuns = Runs<S::bands_per_round * gradient_planes, gradient_bytes / 16>;
  using InputRuns = Runs<S::bands_per_round * S::input_planes, input_bytes / 16>;
  static constexpr int rounds = GradientRuns::rounds + InputRuns::rounds;

  [[nodiscard]] CUDACONV_INLINE bool has_turn(int round) const { return count(round) > 0; }

  template <class Copy>
  CUDACONV_INLINE void for_each_vector(int round, Copy copy) const {
    const auto gradient = [&](int run, int index) {
      const int own = S::bands_per_round > 1 ? over(run, gradient_planes) : 0;
      const int plane = run - own * gradient_planes;
      const int band = first(round) + own;
      return Copied{buffer(round, own) + plane * gradient_bytes + index * 16,
                    G::of_case(block, over(band, per_case)) +
                        G::unit(least(first_plane + plane, G::planes - 1), top(band) * G::width + index),
                    band < end && index < rows(band) * G::width};
    };
    const auto input = [&](int run, int index) {
      const int own = S::bands_per_round > 1 ? over(run, S::input_planes) : 0;
      const int plane = run - own * S::input_planes;
      const int band = first(round) + own;
      return Copied{
          buffer(round, own) + gradient_planes * gradient_bytes + plane * input_bytes + index * 16,
          In::of_case(block, over(band, per_case)) +
              In::unit(least(first_input_plane + plane, In::planes - 1), input_top(band) * In::width + index),
          band < end};
    };
    GradientRuns::visit(0, gradient, copy);
    InputRuns::visit(GradientRuns::rounds, input, copy);
  }
};

// The producer warps' part.
template <class S, class B>
CUDACONV_INLINE void produce_bands(const B& block, int own_block) {
  using Own = Bands<S, B>;
  const Own bands(block, own_block);
  const int warp = uniform(warp_index()) - B::warps;
  if (!is_elected()) return;
#pragma unroll 1
  for (int round = 0; warp < bands.count(round) * Own::pieces; ++round) {
    int bytes = 0;
#pragma unroll 1
    for (int band = bands.first(round); band < bands.first(round) + bands.count(round); ++band) {
      bytes += Own::band_bytes - (S::band - Own::rows(band)) * Own::gradient_planes * S::Gradient::width * 16;
    }
    const int barrier = Own::Buffers::reclaim(round);
    if (warp == 0) arrive_announcing(barrier, bytes);
    bands.for_each_piece(round, warp, kProducerThreads / 32,
                         [&](int to, const char* from, int size) { copy_bulk(to, from, size, barrier); });
  }
}

template <class S, class B>
CUDACONV_INLINE void weight_gradient(const B& block, int own_block) {
  using In = typename S::In;
  using G = typename S::Gradient;
  using Sums = typename Choice<S::product_warps == 1, FilterSums<S>, WarpgroupSums<S>>::Type;
  using Own = Bands<S, B>;
  using Shared = InShared<0>;
  constexpr int column_sets = ceil_div(ceil_div(S::band, S::rows) * Sums::walked_width, 16);
  // Between tasks, in registers. Beside a large tile and the copies, only regular ones find room.
  constexpr bool keeps_places = S::bulk || S::planes / 2 * S::stacks * S::Y::size < 24 ||
                                (S::stacks % S::X::size == 0 && S::filters % 16 == 0);

  const Own bands(block, own_block);
  CopiedTurns<Own, S::depth> copies;
  if constexpr (S::bulk) {
    Own::Buffers::open();
  } else {
    copies.open(bands);
  }
  Own::write_zeros();
  if constexpr (S::bulk) sync_block();
  const int consumer = over(uniform(warp_index()), S::product_warps);
  const int tile = over(consumer, S::ways);
  const int way = modulo(consumer, S::ways);
  Sums sums{bands.first_plane + over(tile, S::stack_tiles) * S::planes,
            bands.first_stack + modulo(tile, S::stack_tiles) * S::stacks};
  const bool active = sums.first_plane < G::planes && sums.first_stack < Sums::all_stacks;
#pragma unroll 1
  for (int round = 0; bands.count(round) > 0; ++round) {
    if constexpr (S::bulk) {
      Own::Buffers::acquire(round);
    } else {
      copies.acquire(bands, round);
    }
#pragma unroll 1
    for (int task = way; active && task < bands.count(round) * column_sets; task += S::ways) {
      const int band = bands.first(round) + over(task, column_sets);
      const int top = Own::top(band);
      const int input_top = Own::input_top(band);
      const int buffer = Own::buffer(round, over(task, column_sets));
      const int column = modulo(S::ways % column_sets == 0 ? way : task, column_sets) * 16;
      sums.template add<Shared, Shared>(
          keeps_places ? column : afresh(column), top, nullptr,
          [&](int plane, int y, int x) {
            constexpr bool whole =
                column_sets * 16 * S::rows == S::band * G::width && G::height % S::band == 0;
            return Row{
                buffer + (plane - bands.first_plane) * Own::gradient_bytes + ((y - top) * G::width + x) * 16,
                whole || y - top < Own::rows(band)};
          },
          nullptr,
          [&](int plane, int y, int x) {
            const int vector =
                ((plane - bands.first_input_plane) * S::input_rows + y - input_top) * In::width + x;
            return Row{buffer - kZeroBytes +
                       or_zeros(kZeroBytes + Own::gradient_planes * Own::gradient_bytes + vector * 16,
                                inside(y - input_top, S::input_rows) && inside(x, In::width))};
          });
    }
    if constexpr (S::bulk) Own::Buffers::release(round);
  }
  if constexpr (S::ways > 1) sync_block();
  sums.finish(block, kFirstBuffer, active, bands.split);
}

}  // namespace cudaconv::kernels
