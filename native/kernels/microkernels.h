// The arithmetic that is compiled once per instruction set. Sizes and strides count floats.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnxseq {

using Size = std::int64_t;  // As in tensors. On macOS, ptrdiff_t is another type.

constexpr Size kCacheLine = 64;  // bytes

enum class Activation { kNone, kGelu, kGeluTanh, kRelu, kSilu };

// What is done to each tile of a product's `c` while it is in the first cache:
// to[i] = activation(c[i]) * factor[i] + residual[i]
struct Finish {
  Activation activation;
  const float* factor;    // may be null
  const float* residual;  // may be null
  float* to;              // may be `c` or `factor`
  Size stride;            // of all three
  Size columns;           // that they have, where `c` has whole vectors
};

// c[i] = start[i] + a[i] * b, for each of `rows` rows.
//
// Every element is summed in the order of `depth`, whatever tile it falls in, so a row's result
// does not depend on the other rows, down to the last bit.
struct Product {
  Size rows, depth;
  Size columns;           // a multiple of Microkernels::lanes
  const float* const* a;  // one pointer per row
  const float* b;         // [columns / (2 * lanes), rounded up][depth][2][lanes]
  const float* start;     // may be `c`
  Size start_stride;      // 0 repeats one row: a bias
  float* c;
  Size c_stride;
  bool backwards;  // Walks b from its end. Alternating reuses what the last pass left in cache.

  // For a product on a part of b:
  Size b_depth = depth;   // what each of its panels holds
  Size blocks = 1;        // `columns` is the width of each block, in b, start and c
  Size block_stride = 0;  // in columns, a multiple of 2 * lanes

  const Finish* finish = nullptr;
  bool streamed = false;  // b is not in cache, so what follows the part in use is fetched meanwhile.
};

// Each block's columns come in slabs of this many vectors: see kernels/rnn/state_matrix.h.
constexpr Size kSlabVectors = 4;

// A row's scale is its largest magnitude over 127, and that is taken to be at least this.
constexpr float kLeastPeak = 1e-30f;

constexpr Size kInt8Panel = 16;  // columns

// Without VNNI, products are first added in 16 bits. That is quicker the more of them fit, which
// they do if their weights of one sign add up to at most 128.
enum class Headroom {
  kNone,
  kPairs,  // numbers 0 and 1 of a column, 2 and 3, and so on
  kFours,  // in every eight, numbers 0, 1, 4, 5 and numbers 2, 3, 6, 7
};

// c[i] = start[i] + a_scales[i] * b_scales * ((a[i] - 128) * b), with exact integer sums.
struct Int8Product {
  Size rows;
  Size depth;                // a multiple of 16
  Size columns;              // a multiple of Microkernels::lanes
  const uint8_t* a;          // [rows][depth]
  const float* a_scales;     // [rows]
  const int8_t* b;           // [columns / kInt8Panel, rounded up][depth / 4][kInt8Panel][4]
  const int32_t* b_offsets;  // -128 times each column's sum
  const float* b_scales;     // [columns]
  Headroom headroom;
  const float* start;  // This and the rest are as in Product.
  Size start_stride;
  float* c;
  Size c_stride;
  bool backwards;
  const Finish* finish;
  bool streamed;
};

// Spreads a row's few large features over their neighbours, before it is rounded to int8.
struct Rotation {
  const float* signs;  // one per feature, and zeros up to a whole block
  Size block;          // the order of the Hadamard matrix: 16, 32, 64 or 128
};

// (x - mean) / sqrt(variance + epsilon) * scale + bias, where the mean is 0 unless `centred`
struct Normalisation {
  bool centred;
  float epsilon;
  const float *scale, *bias;  // Either may be null.
};

// One entry for each distance, query position less key position, from -reach to reach. The
// outermost ones stand for those beyond.
template <typename T>
struct ByDistance {
  const T* entries;  // may be null
  Size reach;
};

// One of DeBERTa's terms: a query, or a key, times the row of `table` that their distance picks.
struct RelativeTerm {
  const float* table;  // may be null; its stride is that of q
  ByDistance<int64_t> buckets;
};

// Dropout keeps an element if the top 24 bits of its draw are at least `least`. At 0, it is off.
struct Draws {
  uint64_t stream, least;
  float scale;
};

// Each is laid out like what it is the gradient of. The results are added to.
struct AttentionGradients {
  const float* dy;
  float *dq, *dk, *dv;
  float *d_bias, *d_distance_bias;  // Either may be null.
};

// Some queries of one head, with all the keys of their sequence.
struct AttentionSpan {
  static constexpr Size kMaxQueries = 512;
  static constexpr Size kKeys = 96;  // that are taken at a time
  static constexpr Size kWidest = 32;  // Sizes in `scratch` are rounded up to this.

  Size queries, keys, head_size;
  Size stride, key_stride;  // of q and y; of k and v
  float scale;
  float cap;  // Unless it is 0, a product becomes cap * tanh(product).
  const float *q, *k, *v;
  float* y;
  const int64_t *query_positions, *key_positions;
  RelativeTerm of_queries, of_keys;
  Size bucket_count;
  // Unless it is null, bias[query_positions[i] * query_stride + key_positions[j]] is added.
  const float* bias;
  Size query_stride;
  ByDistance<float> distance_bias;

  // A key is shut if it is outside a query's range, or not open. Either pointer may be null.
  const int64_t* ranges;  // [queries][first, end]
  const uint8_t* open_keys;
  float fill;  // is added to the score of a shut key, or replaces it
  bool replaces;
  bool skips;  // whether keys outside the ranges may be left out

  Draws draws;  // The weight of key j for query i has the index i * draws_stride + j.
  uint64_t draws_stride;
  AttentionGradients gradients;

  // (2 * queries + 2 * kKeys + kWidest) * (head_size + 1) + (kKeys + kWidest) * (bucket_count + kWidest)
  // Backwards: (keys + kWidest) * (head_size + 5 * kWidest)
  float* scratch;
};

// One frame of CTC's forward or backward algorithm. A row has a probability for each state: floats
// from 1 to 2, and `stride` further on their powers of two, also as floats, with -inf for zero. That
// has the range of logarithms, but loses no digits to a large one, and adds without exponentials.
// Each array is read or written up to whole vectors, and `from` also two states beyond either end.
struct CtcStep {
  Size states, stride;
  Size direction;       // 1 forwards, -1 backwards
  const float* scores;  // the frame's log probability of each state
  const float* skips;   // 0 where a state may be reached from two away, else -inf
  const float* from;
  float* to;
  // Unless `other`, the opposite direction's row at this frame, is null, the first half of the row
  // `shares` gets numbers in proportion to the probability of each state.
  const float* other;
  float* shares;
};

// In the cell functions, `gates` holds one block of `padded` floats per gate, `stride` apart, in
// ONNX's order, and is activated in place.
// `h` and `previous` have exactly `hidden` floats, all else `padded`.
struct Width {
  Size hidden, padded;
};

struct Microkernels {
  const char* name;
  Size lanes;      // floats in a vector
  Size tile_rows;  // `multiply` is fastest on multiples of this
  void (*multiply)(const Product&);
  // Sums the depth up to the end of each column's slab, and the rest apart, then adds the two.
  void (*multiply_halves)(const Product&);
  // These fill one vector's half of a panel: from `count` rows, or from `count` columns.
  void (*transpose)(const float* rows, Size count, Size stride, Size depth, float* panel);
  void (*copy_panel)(const float* columns, Size count, Size stride, Size depth, float* panel);
  void (*multiply_int8)(const Int8Product&);
  // Writes `size` bytes, rounded up to whole lanes, and returns the scale.
  float (*quantise)(const float* row, Size size, uint8_t* bytes);
  // The same, up to a whole block. `scratch` holds as many floats.
  float (*quantise_rotated)(const float* row, Size size, Rotation, float* scratch, uint8_t* bytes);
  // Of `x + residual`, where that may be null. `y` may be `x`. Returns one over the deviation.
  float (*normalise)(const Normalisation&, const float* x, const float* residual, Size size, float* y);
  // Returns the lowest of the queries' best scores.
  float (*attend)(const AttentionSpan&);
  // y = x * cosines + partners * sines. An entry's partner is its neighbour, or half of `size` away.
  void (*rotate)(const float* x, const float* cosines, const float* sines, Size size, bool interleaved, float* y);

  void (*lstm_cell)(Width, float* gates, Size stride, float* cell, float* h);
  // Activates z and r. Unless `reset_state` is null, it gets r * previous.
  void (*gru_gates)(Width, float* gates, Size stride, const float* previous, float* reset_state);
  // `recurrent` is the candidate's recurrent term, still to be scaled by r if `reset_after`.
  void (*gru_cell)(Width, float* gates, Size stride, const float* recurrent, bool reset_after,
                   const float* previous, float* h);
  void (*rnn_cell)(Width, const float* gates, bool relu, float* h);

  // Backwards, `saved` and `dgates` hold blocks of exactly `hidden` floats.
  void (*lstm_backward)(Width, const float* saved, const float* dh, float* dc, float* dgates);
  // Gives dz and dn, what the candidate's product is to be taken of, and leaves dh * z in `dh`.
  void (*gru_backward_update)(Width, const float* saved, const float* previous, bool reset_after,
                              float* dh, float* dgates, float* operand);
  // Gives dr, and adds to `dh` the share of that `product`.
  void (*gru_backward_reset)(Width, const float* saved, const float* previous, bool reset_after,
                             const float* product, float* dh, float* dgates);
  void (*rnn_backward)(Width, const float* saved, bool relu, const float* dh, float* dgates);

  // to[j * to_stride + i] = from[i * stride + j], for whole vectors of i.
  void (*transpose_rows)(const float* from, Size rows, Size stride, Size columns, float* to, Size to_stride);
  // Gives the activation of x or, unless `dy` is null, that times its slope at x.
  void (*activate)(Activation, const float* x, const float* dy, Size size, float* y);
  // Of one row. It adds to `d_scale` and `d_bias`.
  void (*normalise_backward)(const Normalisation&, const float* dy, const float* x, const float* residual,
                             Size size, float* dx, float* d_scale, float* d_bias);
  // It takes no relative terms.
  void (*attend_backward)(const AttentionSpan&);

  // Returns the sum of the shares.
  float (*ctc_step)(const CtcStep&);
};

// The best set that this processor runs and ONNXSEQ_MAX_ISA allows. Throws on an unknown name.
const Microkernels& choose_microkernels();

}  // namespace onnxseq
