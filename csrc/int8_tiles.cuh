// The arguments of int8_gemm.cu, and the tiles of them that a block takes.
#pragma once
#include "hopper.cuh"
#include "int8_adapters.cuh"
#include "int8_endings.cuh"

#define HAS_TERMS (ENDING == RESIDUAL || ENDING == ROTARY)

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;
// For SwiGLU a tile spans two products, the gate and the next, which give one result.
constexpr int SPAN = ENDING == SWIGLU ? 2 : 1, WIDTH = TILE_N / SPAN;

struct Product {
  TensorMap a, b, y_boxes;
  const float *a_scales, *b_scales;  // null b_scales stand for 1
  const void* bias;
  void* y;
  int m, n, k;
  int band;  // tiles go down bands of this many clusters, so that operands stay in L2
  int first_adapter, end_adapter;
};

struct Arguments {
  Product products[PRODUCTS];
#if ADAPTERS
  Adapter adapters[ADAPTERS];
#endif
#if HAS_TERMS
  Ending endings[PRODUCTS];
#endif

  __device__ const Product& operator[](u32 part) const { return products[PRODUCTS > 1 ? part : 0]; }
};

// At the matrix's edges they overlap.
struct Tiles {
  const Arguments& arguments;
  u32 part = 0, down, across, index;
  int row, column;

  __device__ explicit Tiles(const Arguments& arguments) : arguments(arguments) {
    count();
    index = blockIdx.x / CLUSTER;
  }

  __device__ const Product& product(u32 side = 0) const { return arguments[part + side]; }

  __device__ void count() {
    down = (product().m - 1u) / (TILE_M * CLUSTER_M) + 1;
    across = (product().n - 1u) / (WIDTH * CLUSTER_N) + 1;
  }

  __device__ bool next() {
    for (; PRODUCTS > SPAN && part + SPAN < PRODUCTS && index >= down * across; count())
      index -= down * across, part += SPAN;
    if (index >= down * across) return false;
    const u32 band = product().band;
    const u32 top = index / (band * across) * band, within = index - top * across;
    const u32 height = min(band, down - top);
    row = ((top + within % height) * CLUSTER_M + blockIdx.x % CLUSTER_M) * TILE_M;
    column = (within / height * CLUSTER_N + blockIdx.x % CLUSTER_N) * WIDTH;
    row = moved_inside(row, TILE_M, product().m);
    column = moved_inside(column, WIDTH, product().n);
    index += gridDim.x / CLUSTER;
    return true;
  }
};
