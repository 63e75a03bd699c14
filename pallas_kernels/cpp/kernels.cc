// What computes in floats. Compiled once for each instruction set, with INSTRUCTIONS as its name.
#include "attention.h"
#include "dense_and_moe.h"
#include "hyper_connection.h"
#include "indexer.h"
#include "repack.h"
#include "top_k.h"

namespace flashjax::INSTRUCTIONS {

constexpr Arithmetic kFloat32 = arithmetic_of<Float32>();

extern const Kernels kKernels = {&kFloat32, dense,        experts, repack,
                                 attention, index_scores, top_k,   hyper_connection};

#ifdef __AVX512BF16__
extern const Arithmetic kBfloat16 = arithmetic_of<Bfloat16>();
#endif

}  // namespace flashjax::INSTRUCTIONS
