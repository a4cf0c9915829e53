// An int8 layer on a CPU: rotating and quantizing tokens, and their exact product with a weight.
//
// Threads share out the weight's rows. ROWS of them lie in L1, unpacked there if need be, while a
// block of tokens goes by from L2. So for a few tokens the stored weight is read once, as it lies.
//
// Each function takes its tensors' addresses, and then the threads and its sizes. It returns 0 if
// memory ran out. Compiled without contraction, it rounds wherever the references do.
#include <atomic>
#include <cmath>

#include "int8_cpu_unpack.h"

namespace {

constexpr int64_t BLOCK_BYTES = 384 << 10;      // of tokens; chosen on an AMD EPYC (Zen 5)
constexpr int64_t WORK_FOR_A_THREAD = 1 << 19;  // multiplications; less does not pay

// Runs `task(begin, end)` on shares of `count` items, of which each takes that much `work`.
template <class Task> int share(int64_t threads, int64_t count, int64_t work, Task task) {
  threads = std::min({threads, count, ceil_div(count * work, WORK_FOR_A_THREAD)});
  std::atomic<int> outcome = 1;
  in_parallel(threads, [&](int i) {
    try {
      task(count * i / threads, count * (i + 1) / threads);
    } catch (const std::bad_alloc&) {
      outcome = 0;
    }
  });
  return outcome;
}

// One factor of the Kronecker product: the 4×4 regular Hadamard matrix, on values STRIDE apart.
template <int STRIDE> void mix(float* values, int64_t count) {
  for (float* at = values; at < values + count; at += 4 * STRIDE)
    for (int i = 0; i < STRIDE; ++i) {
      const float a = at[i], b = at[i + STRIDE], c = at[i + 2 * STRIDE], d = at[i + 3 * STRIDE];
      const float half = ((a + b) + (c + d)) * 0.5f;
      at[i] = half - d, at[i + STRIDE] = half - c;
      at[i + 2 * STRIDE] = half - b, at[i + 3 * STRIDE] = half - a;
    }
}

// To a float of 16 bits, of which FRACTION follow the point. What would overflow stays unrounded.
template <int FRACTION> void round_row(float* values, int64_t count) {
  constexpr uint32_t LOW = (1 << (23 - FRACTION)) - 1, TOP = FRACTION == 7 ? 0x7F7F8000 : 0x477FF000;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = load<uint32_t>(values + i), size = bits & 0x7FFFFFFF;
    const uint32_t normal = (bits + LOW / 2 + (bits >> (23 - FRACTION) & 1)) & ~LOW;
    const float tiny = (values[i] + 0.75f) - 0.75f;  // fp16's subnormals are 2⁻²⁴ apart
    const uint32_t rounded = FRACTION == 10 && size < 0x38800000 ? load<uint32_t>(&tiny) : normal;
    memcpy(values + i, size < TOP ? &rounded : &bits, 4);
  }
}

// Returns the scale. As integers, magnitudes keep their order, and NaN is the largest.
float quantize_row(const float* values, int64_t count, float limit, int8_t* __restrict codes) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::max(largest, load<int32_t>(values + i) & 0x7FFFFFFF);
  const float scale = largest ? std::max(load<float>(&largest) / limit, 0x1p-100f) : 1.f;
  for (int64_t i = 0; i < count; ++i) codes[i] = to_code(values[i] / scale);
  return scale;
}

// From exact sums to y.
struct Epilogue {
  const float *a_scales, *b_scales;
  Floats bias, y;
  int64_t n;

  Epilogue(void* const* tensors, const int64_t* sizes)
      : a_scales(static_cast<float*>(tensors[0])), b_scales(static_cast<float*>(tensors[1])),
        bias{tensors[2], sizes[0]}, y{tensors[3], sizes[1]}, n(sizes[2]) {}

  template <int COUNT> void write(int64_t token, int64_t row, const int32_t* sums) const {
    float values[COUNT], biases[COUNT];
    for (int i = 0; i < COUNT; ++i)
      values[i] = float(sums[i]) * (a_scales[token] * b_scales[row + i]);
    if (bias.data) {
      bias.read(row, COUNT, biases);
      for (int i = 0; i < COUNT; ++i) values[i] += biases[i];
    }
    y.write(token * n + row, COUNT, values);
  }

  // Of up to COUNT outputs.
  template <int COUNT> void write_some(int64_t token, int64_t row, const int32_t* sums) const {
    if (row + COUNT <= n) return write<COUNT>(token, row, sums);
    for (int i = 0; row + i < n; ++i) write<1>(token, row + i, sums + i);
  }
};

// Rows that are filled with zeros to whole steps. One more keeps them off each other's cache sets.
template <class Item> struct Padded {
  struct alignas(64) Step {
    Item items[64];
  };
  int64_t steps;
  std::vector<Step> memory;

  Padded(int64_t rows, int64_t k) : steps(ceil_div(k, 64) + 1), memory(rows * steps) {}
  Item* operator[](int64_t row) { return reinterpret_cast<Item*>(&memory[row * steps]); }
};

// The totals of up to COUNT tokens, which are `stride` apart. `ahead` is fetched meanwhile.
template <int COUNT>
void multiply_tile(const Token* x, int64_t tokens, int64_t stride, const int8_t* const* rows,
                   int64_t k, const uint8_t* ahead, Totals* to) {
  if constexpr (COUNT > 1)
    if (tokens < COUNT) return multiply_tile<COUNT - 1>(x, tokens, stride, rows, k, ahead, to);
  Sums sums[COUNT][ROWS] = {};
  for (int64_t at = 0; at < k; at += STEP) {
    Operand weights[ROWS];
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; ++row) weights[row] = weights_at(rows[row] + at);
    if (ahead)
#pragma GCC unroll 4
      for (int line = 0; line < ROWS * STEP; line += 64) __builtin_prefetch(ahead + ROWS * at + line);
#pragma GCC unroll 6
    for (int token = 0; token < COUNT; ++token) {
      const Operand values = load<Operand>(x + token * stride + at);
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row)
        sums[token][row] = dot(sums[token][row], weights[row], values);
    }
  }
#pragma GCC unroll 6
  for (int token = 0; token < COUNT; ++token)
    to[token] = totals(sums[token][0], sums[token][1], sums[token][2], sums[token][3]);
}

// The outputs of the panels from `begin` to `end`, each of ROWS rows.
void multiply(const int8_t* a, int64_t m, const Weight& b, const Epilogue& epilogue, int64_t begin,
              int64_t end) {
  const int64_t k = b.k, fitting = std::max<int64_t>(1, BLOCK_BYTES / (k * sizeof(Token) * TOKENS));
  const int64_t most = std::min(m, TOKENS * ceil_div(m, TOKENS * ceil_div(m, TOKENS * fitting)));
  const bool is_in_place = b.encoding == PLAIN && k % STEP == 0;
  Padded<Token> x(most, k);
  Padded<int8_t> panel(is_in_place ? 0 : ROWS, k);
  std::vector<uint32_t> excess(most);
  for (int64_t first = 0; first < m; first += most) {
    const int64_t tokens = std::min(most, m - first);
    for (int64_t token = 0; token < tokens; ++token) {
      const int8_t* from = a + (first + token) * k;
      uint32_t sum = 0;
      for (int64_t i = 0; OFFSET && i < k; ++i) sum += from[i];
      std::copy_n(from, k, x[token]);
      excess[token] = OFFSET * sum;
    }
    for (int64_t top = begin * ROWS; top < end * ROWS; top += ROWS) {
      const int8_t* rows[ROWS];
      for (int i = 0; i < ROWS; ++i) {
        const int64_t row = std::min(top + i, b.n - 1);
        if (!is_in_place) b.unpack(row, panel[i]);
        rows[i] = is_in_place ? reinterpret_cast<const int8_t*>(b.codes) + row * k : panel[i];
      }
      const bool fetches = top + 2 * ROWS <= b.n && is_in_place;
      const uint8_t* next = fetches ? b.codes + (top + ROWS) * k : nullptr;
      for (int64_t token = 0; token < tokens; token += TOKENS) {
        Totals tile[TOKENS];
        multiply_tile<TOKENS>(x[token], tokens - token, 64 * x.steps, rows, k,
                              token ? nullptr : next, tile);
        for (int64_t i = 0; i < std::min<int64_t>(TOKENS, tokens - token); ++i) {
          const Totals exact = tile[i] - excess[token + i];
          int32_t sums[ROWS];
          memcpy(sums, &exact, sizeof sums);
          epilogue.write_some<ROWS>(first + token + i, top, sums);
        }
      }
    }
  }
}

Weight weight_of(void* const* tensors, const int64_t* sizes) {
  const auto* codes = static_cast<uint8_t*>(tensors[0]);
  return {codes, static_cast<float*>(tensors[1]), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
}

}  // namespace

// x, codes, scales; threads, m, k, the bytes of an x, its fraction's bits, the rotation, the limit.
extern "C" int quantize(void* const* tensors, const int64_t* sizes) {
  const int64_t k = sizes[2], fraction = sizes[4], rotation = sizes[5];
  const Floats x{tensors[0], sizes[3]};
  return share(sizes[0], sizes[1], 64 * k, [&](int64_t begin, int64_t end) {
    std::vector<float> row(k);
    for (int64_t token = begin; token < end; ++token) {
      x.read(token * k, k, row.data());
      if (rotation > 1) mix<1>(row.data(), k);
      if (rotation > 4) mix<4>(row.data(), k);
      if (rotation > 16) mix<16>(row.data(), k);
      if (rotation > 64) mix<64>(row.data(), k);
      if (rotation > 1 && fraction < 23) (fraction == 7 ? round_row<7> : round_row<10>)(row.data(), k);
      int8_t* codes = static_cast<int8_t*>(tensors[1]) + token * k;
      static_cast<float*>(tensors[2])[token] = quantize_row(row.data(), k, sizes[6], codes);
    }
  });
}

// A `Weight`'s two tensors, and its int8 values; threads, and the weight's five sizes.
extern "C" int unpack(void* const* tensors, const int64_t* sizes) {
  const Weight b = weight_of(tensors, sizes + 1);
  return share(sizes[0], b.n, 8 * b.k, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      b.unpack(row, static_cast<int8_t*>(tensors[2]) + row * b.k);
  });
}

// An `Epilogue`'s four tensors, a, and a `Weight`'s two; threads, m, and the sizes of those two.
extern "C" int gemm(void* const* tensors, const int64_t* sizes) {
  const Epilogue epilogue(tensors, sizes + 2);
  const Weight b = weight_of(tensors + 5, sizes + 5);
  const int64_t m = sizes[1];
  return share(sizes[0], ceil_div(b.n, ROWS), ROWS * m * b.k, [&](int64_t begin, int64_t end) {
    multiply(static_cast<int8_t*>(tensors[4]), m, b, epilogue, begin, end);
  });
}

// For another library's sums, of `count` outputs from `first`, which are whole multiples of 64 but
// at the end. An `Epilogue`'s four tensors, and the sums; threads, m, its sizes, `first`, `count`.
extern "C" int finish(void* const* tensors, const int64_t* sizes) {
  const Epilogue epilogue(tensors, sizes + 2);
  const int64_t first = sizes[5], count = sizes[6];
  return share(sizes[0], sizes[1], 16 * count, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token)
      for (int64_t i = 0; i < count; i += 64)
        epilogue.write_some<64>(token, first + i,
                                static_cast<int32_t*>(tensors[4]) + token * count + i);
  });
}
