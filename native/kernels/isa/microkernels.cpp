// Compiled once per instruction set: see add_microkernels in CMakeLists.txt.
#include "kernels/isa/cells.h"
#include "kernels/isa/cells_backward.h"
#include "kernels/isa/multiply.h"

#define ONNXSEQ_QUOTE(text) #text
#define ONNXSEQ_NAME(macro) ONNXSEQ_QUOTE(macro)

namespace onnxseq::isa {

extern const Microkernels ONNXSEQ_ISA = {
    ONNXSEQ_NAME(ONNXSEQ_ISA), kLanes, kTileRows, multiply, transpose, copy_panel,
    lstm_cell, gru_gates, gru_cell, rnn_cell,
    lstm_backward, gru_backward_update, gru_backward_reset, rnn_backward,
};

}  // namespace onnxseq::isa
