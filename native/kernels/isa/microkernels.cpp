// Compiled once per instruction set: see add_microkernels in CMakeLists.txt.
#include "kernels/isa/activate.h"
#include "kernels/isa/attend.h"
#include "kernels/isa/attend_backward.h"
#include "kernels/isa/cells.h"
#include "kernels/isa/cells_backward.h"
#include "kernels/isa/ctc.h"
#include "kernels/isa/multiply.h"
#include "kernels/isa/multiply_int8.h"
#include "kernels/isa/normalise.h"
#include "kernels/isa/quantise.h"
#include "kernels/isa/rotate.h"

#define ONNXSEQ_QUOTE(text) #text
#define ONNXSEQ_NAME(macro) ONNXSEQ_QUOTE(macro)

namespace onnxseq::isa {

extern const Microkernels ONNXSEQ_ISA = {
    ONNXSEQ_NAME(ONNXSEQ_ISA), kLanes, FloatTiles<false>::kRows,
    multiply<false>, multiply<true>, transpose, copy_panel, multiply_int8, quantise,
    quantise_rotated, normalise, attend, rotate,
    lstm_cell, gru_gates, gru_cell, rnn_cell,
    lstm_backward, gru_backward_update, gru_backward_reset, rnn_backward,
    transpose_rows, activate, normalise_backward, attend_backward,
    ctc_step,
};

}  // namespace onnxseq::isa
