// Compiled once for each instruction set, with INSTRUCTIONS as its name.
#include "attention.h"
#include "dense_and_moe.h"
#include "hyper_connection.h"

namespace flashjax::INSTRUCTIONS {

const Kernels kFloat32 = {dense<Float32>, experts<Float32>, attention, index_scores, mix_residual};

#ifdef __AVX512BF16__
const Kernels kBfloat16 = {dense<Bfloat16>, experts<Bfloat16>, attention, index_scores,
                           mix_residual};
#endif

}  // namespace flashjax::INSTRUCTIONS
