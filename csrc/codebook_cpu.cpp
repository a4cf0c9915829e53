// y = x·Wᵀ + bias on a CPU, summed in fp32, where W[n, k] = norms[n]·centroids[index[n, k]].
//
// The indices are one stream of values of 1 to 8 bits, low bit first, with no padding between rows.
// NVFP4 is such a codebook with a further scale for each 16 columns, and so is grouped int4.
//
// Threads share out the outputs, so no sum depends on how many there are. One token is multiplied
// as the weights are decoded. For more, a few rows at a time are decoded into a panel that fits L1,
// and meet a block of tokens that fits L2.
#include <atomic>
#include <memory>

#include "codebook_decoders.h"
#include "cpu.h"

struct Problem {
  const uint8_t* indices;
  const float* centroids;
  const uint8_t* block_scales;  // in the 128×4 swizzle; or with a `group`, rows of fp16; or null
  const float* scale_values;    // of each of their codes
  Floats norms;
  Floats x;     // or null, to write W itself to y
  Floats bias;  // or null
  Floats y;
  int64_t m, n, k, bits, group, is_int8, threads;
};

namespace {

// A tile's sums, a vector of each token and one of weights fill the registers.
constexpr int ROWS = 4, TOKENS = LANES == 16 ? 6 : 3;
constexpr int64_t PANEL_COLUMNS = 1024, BLOCK_TOKENS = 72;  // chosen on an AMD EPYC (Zen 3)
constexpr int64_t WORK_FOR_A_THREAD = 1 << 18;              // multiplications; less does not pay
constexpr int64_t PANEL_VECTORS = PANEL_COLUMNS / LANES;

float total(Vector sums) {
  using Four = float __attribute__((vector_size(16)));
  Four parts[LANES / 4];
  memcpy(parts, &sums, sizeof sums);
  for (int i = 1; i < LANES / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

enum Scaling { UNSCALED, BY_BLOCKS, BY_GROUPS, AS_INT8 };  // the last needs no look-up

template <int BITS, Scaling SCALING> class Weights {
  const Problem& problem;
  const Decoder<BITS> decoder;
  uint8_t spare[PANEL_COLUMNS * BITS / 8 + OVERREAD];

 public:
  explicit Weights(const Problem& problem) : problem(problem), decoder(problem.centroids) {}

  // Hands `use` each run of up to PANEL_COLUMNS columns of a row. The last may run over the row.
  template <class Use> void each_run(int64_t row, int64_t first, int64_t columns, Use use) {
    const int64_t runs = ceil_div(columns, RUN);
    const uint8_t* bytes = readable((row * problem.k + first) * BITS, runs * 4 * BITS);
    const Decoder<BITS> decode = decoder;  // a copy, which stores cannot alias, stays in registers
    const int shift = SCALING == BY_GROUPS ? __builtin_ctz(problem.group / RUN) : 0;
    const uint16_t* groups = reinterpret_cast<const uint16_t*>(problem.block_scales);
    if (SCALING == BY_GROUPS) groups += (row * problem.k + first) / RUN >> shift;
    for (int64_t i = 0; i < runs; ++i) {
      Run run;
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(bytes) + (i + 192) * 4 * BITS));
      if (SCALING == AS_INT8) widen(bytes + i * RUN, run);
      else decode(bytes + i * 4 * BITS, run);
      if (SCALING == BY_BLOCKS) scale(run, row, first / RUN + i);
      if (SCALING == BY_GROUPS)
        for (Vector& vector : run) vector *= problem.scale_values[groups[i >> shift]];
      use(i * RUN_VECTORS, run);
    }
  }

  // Copies columns of x into the order of the weights, and fills their last run with zeros.
  void arrange(int64_t token, int64_t first, int64_t columns, Vector* to) const {
    std::fill_n(to + (columns - 1) / RUN * RUN_VECTORS, RUN_VECTORS, Vector{});
    problem.x.read(token * problem.k + first, columns, to);
    for (int64_t i = 0; i < ceil_div(columns, LANES); ++i) {
      const Vector given = to[i];
      for (int column = 0; column < LANES; ++column) to[i][lane_of<BITS>(column)] = given[column];
    }
  }

  static Vector in_order(Vector decoded) {
    Vector ordered;
    for (int column = 0; column < LANES; ++column) ordered[column] = decoded[lane_of<BITS>(column)];
    return ordered;
  }

  void decode(int64_t row, int64_t first, int64_t columns, Vector* to) {
    each_run(row, first, columns, [=](int64_t at, const Run& run) {
      for (int i = 0; i < RUN_VECTORS; ++i) to[at + i] = run[i];
    });
  }

 private:
  // The stream itself; or a copy, where the bits start inside a byte or lie near its end.
  const uint8_t* readable(int64_t bit, int64_t count) {
    const uint8_t* bytes = problem.indices + bit / 8;
    const int64_t left = ceil_div(problem.n * problem.k * BITS, 8) - bit / 8;
    if (bit % 8 == 0 && count + OVERREAD <= left) return bytes;
    const auto at = [=](int64_t i) { return i < left ? bytes[i] : 0; };
    for (int64_t i = 0; i < count + OVERREAD; ++i) spare[i] = (at(i + 1) << 8 | at(i)) >> bit % 8;
    return spare;
  }

  void scale(Run& run, uint64_t row, uint64_t index) const {
    const uint64_t tile = row / 128 * ceil_div(problem.k, 64) + index / 2;
    const uint8_t* codes =
        problem.block_scales + 512 * tile + row % 32 * 16 + row % 128 / 32 * 4 + index % 2 * 2;
    for (int i = 0; i < RUN_VECTORS; ++i) run[i] *= problem.scale_values[codes[i * LANES / 16]];
  }
};

// sums[token][row] += the products of up to COUNT tokens with a panel's rows.
template <int COUNT>
void multiply_tile(const Vector* x, int64_t tokens, const Vector* panel, int64_t vectors,
                   float (*sums)[ROWS]) {
  if constexpr (COUNT > 1)
    if (tokens < COUNT) return multiply_tile<COUNT - 1>(x, tokens, panel, vectors, sums);
  Vector tile[COUNT][ROWS] = {};
  for (int64_t i = 0; i < vectors; ++i)
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; ++row) {
      const Vector weights = panel[row * PANEL_VECTORS + i];
#pragma GCC unroll 6
      for (int token = 0; token < COUNT; ++token)
        tile[token][row] += weights * x[token * PANEL_VECTORS + i];
    }
#pragma GCC unroll 6
  for (int token = 0; token < COUNT; ++token)
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; ++row) sums[token][row] += total(tile[token][row]);
}

void finish(const Problem& problem, int64_t token, int64_t row, float sum) {
  const float value = sum * problem.norms[row] + (problem.bias.data ? problem.bias[row] : 0.f);
  problem.y.write(token * problem.n + row, 1, &value);
}

template <class Source>
void write_weights(const Problem& problem, Source& weights, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row)
    for (int64_t first = 0; first < problem.k; first += PANEL_COLUMNS) {
      const int64_t columns = std::min(PANEL_COLUMNS, problem.k - first);
      Vector panel[PANEL_VECTORS];
      weights.decode(row, first, columns, panel);
      const float norm = problem.norms[row];
      for (int64_t i = 0; i < ceil_div(columns, LANES); ++i)
        panel[i] = weights.in_order(panel[i]) * norm;
      problem.y.write(row * problem.k + first, columns, panel);
    }
}

template <class Source>
void multiply_one(const Problem& problem, Source& weights, int64_t begin, int64_t end) {
  std::vector<Vector> x(ceil_div(problem.k, RUN) * RUN_VECTORS);
  weights.arrange(0, 0, problem.k, x.data());
  for (int64_t row = begin; row < end; ++row) {
    Run sums = {}, others = {};  // which take turns, so that no run waits for the last one's sum
    for (int64_t first = 0; first < problem.k; first += PANEL_COLUMNS) {
      const Vector* part = x.data() + first / LANES;
      weights.each_run(row, first, std::min(PANEL_COLUMNS, problem.k - first),
                       [&](int64_t at, const Run& run) {
                         for (int i = 0; i < RUN_VECTORS; ++i) {
                           const Vector sum = others[i] + run[i] * part[at + i];
                           others[i] = sums[i], sums[i] = sum;
                         }
                       });
    }
    for (int i = 0; i < RUN_VECTORS; ++i) sums[i] += others[i];
    for (int i = 1; i < RUN_VECTORS; ++i) sums[0] += sums[i];
    finish(problem, 0, row, total(sums[0]));
  }
}

#ifdef __AVX512BW__
// Grouped int4 in half the instructions. The table is scaled instead of the weights, and a byte's
// nibbles go to two vectors, which meet the even and the odd columns of x.
void multiply_one(const Problem& problem, Weights<4, BY_GROUPS>&, int64_t begin, int64_t end) {
  const int64_t k = problem.k, runs = problem.group / RUN;
  std::vector<Vector> x(k / LANES);
  for (int64_t i = 0; i < k; ++i) x[i / RUN * 2 + i % 2][i % RUN / 2] = problem.x[i];
  const Vector centroids = _mm512_loadu_ps(problem.centroids);
  const auto* bytes = reinterpret_cast<const __m128i*>(problem.indices) + begin * k / RUN;
  const auto* scales = reinterpret_cast<const int16_t*>(problem.block_scales);
  scales += begin * k / problem.group;
  for (int64_t row = begin; row < end; ++row) {
    Vector even = {}, odd = {}, other_even = {}, other_odd = {};
    for (const Vector* part = x.data(); part < x.data() + x.size();) {
      const __m512 table = centroids * Vector(_mm512_cvtph_ps(_mm256_set1_epi16(*scales++)));
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(bytes) + 4096));
      for (int64_t run = 0; run < runs; ++run, part += 2) {
        const __m512i pairs = _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes++));
        even += Vector(_mm512_permutexvar_ps(pairs, table)) * part[0];
        odd += Vector(_mm512_permutexvar_ps(_mm512_srli_epi32(pairs, 4), table)) * part[1];
        std::swap(even, other_even), std::swap(odd, other_odd);
      }
    }
    finish(problem, 0, row, total((even + odd) + (other_even + other_odd)));
  }
}
#endif

template <class Source>
void multiply_many(const Problem& problem, Source& weights, int64_t begin, int64_t end) {
  const int64_t most = std::min(BLOCK_TOKENS, problem.m), panels = ceil_div(end - begin, ROWS);
  const std::unique_ptr<Vector[]> x(new Vector[most * PANEL_VECTORS]);
  Vector panel[ROWS * PANEL_VECTORS];
  for (int64_t first_token = 0; first_token < problem.m; first_token += most) {
    const int64_t tokens = std::min(most, problem.m - first_token);
    const auto sums = std::make_unique<float[][ROWS]>(panels * tokens);
    for (int64_t first = 0; first < problem.k; first += PANEL_COLUMNS) {
      const int64_t columns = std::min(PANEL_COLUMNS, problem.k - first);
      for (int64_t token = 0; token < tokens; ++token)
        weights.arrange(first_token + token, first, columns, &x[token * PANEL_VECTORS]);
      for (int64_t index = 0; index < panels; ++index) {
        for (int row = 0; row < ROWS; ++row)
          weights.decode(std::min(begin + index * ROWS + row, end - 1), first, columns,
                         panel + row * PANEL_VECTORS);
        for (int64_t token = 0; token < tokens; token += TOKENS)
          multiply_tile<TOKENS>(&x[token * PANEL_VECTORS], tokens - token, panel,
                                ceil_div(columns, LANES), &sums[index * tokens + token]);
      }
    }
    for (int64_t token = 0; token < tokens; ++token)
      for (int64_t row = begin; row < end; ++row)
        finish(problem, first_token + token, row,
               sums[(row - begin) / ROWS * tokens + token][(row - begin) % ROWS]);
  }
}

// Computes the outputs from `begin` to `end`.
template <int BITS, Scaling SCALING = UNSCALED>
void work(const Problem& problem, int64_t begin, int64_t end) {
  Weights<BITS, SCALING> weights(problem);
  if (!problem.x.data) write_weights(problem, weights, begin, end);
  else if (problem.m == 1) multiply_one(problem, weights, begin, end);
  else multiply_many(problem, weights, begin, end);
}

}  // namespace

// Returns the number of threads that shared the work, or 0 if memory ran out.
extern "C" int codebook_cpu(const Problem* given) {
  const Problem problem = *given;
  constexpr decltype(&work<1>) BY_WIDTH[] = {work<1>, work<2>, work<3>, work<4>,
                                             work<5>, work<6>, work<7>, work<8>};
  const auto chosen = problem.is_int8         ? work<8, AS_INT8>
                      : !problem.block_scales ? BY_WIDTH[problem.bits - 1]
                      : problem.group         ? work<4, BY_GROUPS>
                                              : work<4, BY_BLOCKS>;
  const int64_t panels = ceil_div(problem.n, ROWS);
  const int64_t worthwhile = ceil_div(problem.m * problem.n * problem.k, WORK_FOR_A_THREAD);
  const int threads = std::min({problem.threads, panels, worthwhile});
  std::atomic<int> outcome = threads;
  in_parallel(threads, [&](int i) {
    try {
      chosen(problem, panels * i / threads * ROWS,
             std::min(panels * (i + 1) / threads * ROWS, problem.n));
    } catch (const std::bad_alloc&) {
      outcome = 0;
    }
  });
  return outcome;
}
