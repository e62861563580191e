// What every kernel of the grouped GEMM does with its finished sums. If EXPERT_BIASES, each matrix has a bias of its
// own, and up's biases follow all of the gate's. Otherwise only a GEMM that has one matrix and no SwiGLU may have a
// bias. ALPHA is that of graph.SwiGLU. With GELU, a graph.GeGLU takes the SwiGLU's place.
#pragma once
#include "arith.cuh"

// Returns where a matrix's biases start in gemm.bias. Set 1 is up.
DEVICE int first_bias(const GroupedGEMM& gemm, int set, int matrix) {
  return EXPERT_BIASES ? (set * gemm.matrices + matrix) * gemm.outputs : 0;
}

// The biases of one output of a SwiGLU.
struct GateBiases {
  float gate = 0, up = 0;

  DEVICE void read(const GroupedGEMM& gemm, int matrix, int output) {
    if (!EXPERT_BIASES) return;
    gate = gemm.bias[first_bias(gemm, 0, matrix) + output];
    up = gemm.bias[first_bias(gemm, 1, matrix) + output];
  }

  DEVICE float activate(float gate_sum, float up_sum, float limit) const {
    if (EXPERT_BIASES) {
      gate_sum += gate;
      up_sum += up;
    }
    return GELU ? tanh_gelu(gate_sum) * up_sum : silu_and_mul(gate_sum, up_sum, limit, ALPHA);
  }
};
