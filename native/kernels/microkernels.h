// The arithmetic that is compiled once per instruction set. Sizes and strides count floats.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnxseq {

using Size = std::ptrdiff_t;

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
};

// Each block's columns come in slabs of this many vectors: see kernels/rnn/state_matrix.h.
constexpr Size kSlabVectors = 4;

// A row's scale is its largest magnitude over 127, and that is taken to be at least this.
constexpr float kLeastPeak = 1e-30f;

// c[i] = start[i] + a_scales[i] * b_scales * ((a[i] - 128) * b), with exact integer sums.
struct Int8Product {
  Size rows;
  Size depth;                // a multiple of 8 and of Microkernels::lanes
  Size columns;              // a multiple of Microkernels::lanes
  const uint8_t* a;          // [rows][depth]
  const float* a_scales;     // [rows]
  const int8_t* b;           // [columns / lanes][depth / 4][lanes][4]
  const int32_t* b_offsets;  // -128 times each column's sum
  const float* b_scales;     // [columns]
  // In every eight weights of a column, those of one sign add up to at most 128 among numbers
  // 0, 1, 4, 5 and among 2, 3, 6, 7. Four products then fit 16 bits, which is faster without VNNI.
  bool headroom;
  const float* start;  // This and the rest are as in Product.
  Size start_stride;
  float* c;
  Size c_stride;
  bool backwards;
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
  // These fill one vector's half of a panel: from `count` rows of `depth` floats, or `count` columns.
  void (*transpose)(const float* rows, Size count, Size depth, float* panel);
  void (*copy_panel)(const float* columns, Size count, Size stride, Size depth, float* panel);
  void (*multiply_int8)(const Int8Product&);
  // Writes `size` bytes, rounded up to whole lanes, and returns the scale.
  float (*quantise)(const float* row, Size size, uint8_t* bytes);
  // Turns `scale * scores + bias` into weights that are not yet divided by their sum, and returns
  // one over that sum, or 0 if every score is -inf. `count` is a multiple of `lanes`.
  float (*softmax)(float* scores, const float* bias, float scale, Size count);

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
};

// The best set that this processor runs and ONNXSEQ_MAX_ISA allows. Throws on an unknown name.
const Microkernels& choose_microkernels();

}  // namespace onnxseq
