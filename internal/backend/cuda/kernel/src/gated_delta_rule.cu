// The gated delta rule (Gated DeltaNet and KDA) in FP32, with the CPU's bits.
//
// A block takes one sequence through BLOCK_COLUMNS columns of one head's state, which stays in registers. A sum down a
// column is made of DELTA_CHAINS interleaved chains, and each thread has one chain of one column. Keys have KEY_DIM
// columns. A head has FACTORS decay factors: either one, or one for each key column. The inputs are double-buffered,
// TOKENS at a time. The grid is [blocks of all heads][sequences], so that a long prefill's blocks get different SMs.
//
// A sequence's tokens come in this order:
//
//  1. The accepted rows of its previous step, from the log, if the stored state lacks them.
//  2. The rows that earlier draft passes of this step have logged.
//  3. This pass's rows. If they are speculative, they are logged too.
//
// With `stores`, the state is stored before the first speculative row, or else at the end.
//
// The slot counts the previous step's accepted rows only until accept_tokens.cu runs. A launch after that gets those
// counts in pending_counts, which is otherwise null.
#include "reduce.cuh"
#include "step.cuh"

constexpr int THREADS = BLOCK_COLUMNS * DELTA_CHAINS;
constexpr int WARPS = THREADS / 32;
constexpr int TOKENS = 16;
constexpr int EACH = KEY_DIM / DELTA_CHAINS;
// Neighbouring lanes have the same chain. They read the same keys, and shared memory serves such a warp twice as fast.
constexpr int CHAIN_LANES = 32 / DELTA_CHAINS;
static_assert(BLOCK_COLUMNS == 32 && DELTA_CHAINS == 4);

// A vector of KEY_DIM numbers. Each chain's numbers are contiguous, and start in a different quarter of the banks.
struct alignas(16) Chains {
  float of[DELTA_CHAINS][(EACH + 15) / 16 * 16 + 8];
};

struct Inputs {
  Chains q[TOKENS], k[TOKENS], decays[FACTORS > 1 ? TOKENS : 1];
  float v[TOKENS][BLOCK_COLUMNS], decay[TOKENS], beta[TOKENS];
};

struct Shared {
  Inputs buffers[2];
};

// A block's part of one token's inputs, in the activations or in the log. The log has no queries.
struct Token {
  const float *q, *k, *v, *decay, *beta;
};

// A warp starts to copy a token into place t of a buffer. The block has `columns` value columns.
DEVICE void fetch(Inputs& to, int t, const Token& token, int columns) {
  const int lane = threadIdx.x % 32;
  const auto copy_chains = [&](Chains& chains, const float* from) {
    const u32 first = shared_address(&chains.of[lane % DELTA_CHAINS][lane / DELTA_CHAINS]);
#pragma unroll
    for (int i = 0; i < KEY_DIM; i += 32)
      copy_word_async_if(from && (KEY_DIM % 32 == 0 || i + lane < KEY_DIM), first + i / DELTA_CHAINS * 4,
                         from + i + lane);
  };
  copy_chains(to.q[t], token.q);
  copy_chains(to.k[t], token.k);
  if (FACTORS > 1) copy_chains(to.decays[t], token.decay);
  copy_word_async_if(lane < columns, shared_address(&to.v[t][lane]), token.v + lane);
  copy_word_async_if(FACTORS == 1 && lane == 0, shared_address(&to.decay[t]), token.decay);
  copy_word_async_if(lane == 0, shared_address(&to.beta[t]), token.beta);
}

// Adds up a column's chains, in the CPU's order.
DEVICE float sum_chains(float sum) {
  sum += shuffle_xor(sum, 2 * CHAIN_LANES);
  return sum + shuffle_xor(sum, CHAIN_LANES);
}

// A thread's share of the state.
struct State {
  const int chain = threadIdx.x % 32 / CHAIN_LANES;
  const int column = threadIdx.x / 32 * CHAIN_LANES + threadIdx.x % CHAIN_LANES;  // within the block
  float rows[EACH];

  // Applies token t of a buffer, and returns this chain's part of its output.
  DEVICE float advance(const Inputs& in, int t) {
    float key[EACH];
    float predicted = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      key[i] = in.k[t].of[chain][i];
      rows[i] *= FACTORS > 1 ? in.decays[t].of[chain][i] : in.decay[t];
      predicted = fmaf(rows[i], key[i], predicted);
    }
    const float change = (in.v[t][column] - sum_chains(predicted)) * in.beta[t];
    float result = 0;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      rows[i] = fmaf(key[i], change, rows[i]);
      result = fmaf(rows[i], in.q[t].of[chain][i], result);
    }
    return result;
  }
};

KERNEL(gated_delta_rule, THREADS, Shared)(const Step* step, Rows<const float> q, Rows<const float> k,
                                          Rows<const float> v, Rows<const float> decay, Rows<const float> beta,
                                          int group, int value_dim, int first_cell, Rows<float> log, int stores,
                                          const int* pending_counts, Rows<OUT> out) {
  release_next();
  if (blockIdx.y >= step->seqs) return;
  const Seq seq = step->seq[blockIdx.y];
  const int head_blocks = (value_dim + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
  const int heads = gridDim.x / head_blocks;
  const int head = blockIdx.x / head_blocks;
  const int left = blockIdx.x % head_blocks * BLOCK_COLUMNS;
  const int columns = min(BLOCK_COLUMNS, value_dim - left);
  const int pending = seq.pending < 0 ? 0 : pending_counts ? pending_counts[seq.slot] : step->slot[seq.slot].accepted;
  const bool fresh = step->slot[seq.slot].computed == pending;
  const int own_log = step->log_base + seq.log + seq.logged;

  // The state is stored in panels of DELTA_COLUMNS columns. The block may reach past a head's last panel.
  State state;
  const int panels = (value_dim + DELTA_COLUMNS - 1) / DELTA_COLUMNS;
  const int panel = (left + state.column) / DELTA_COLUMNS;
  const bool has_panel = panel < panels;
  float* cell = cell_of(step->cells, seq.slot, first_cell, 1, head * panels + min(panel, panels - 1), 0);
  float* stored = cell + state.chain * DELTA_COLUMNS + state.column % DELTA_COLUMNS;
  constexpr int ROW_STRIDE = DELTA_CHAINS * DELTA_COLUMNS;
  const auto store_state = [&] {
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (has_panel) stored[i * ROW_STRIDE] = state.rows[i];
  };

  // Where the block's part starts in each input, and where each input starts in a row of the log.
  const int key_at = head / group * KEY_DIM;
  const int value_at = head * value_dim + left;
  const int logged_v = heads / group * KEY_DIM;
  const int logged_decay = logged_v + heads * value_dim;
  const int logged_beta = logged_decay + heads * FACTORS;
  // Tokens are numbered from this pass's first row, so logged ones have negative numbers.
  const int first_token = -pending - seq.logged;
  const auto computed_token = [&](int n) {
    const int row = seq.first_row + n;
    return Token{q[row] + key_at, k[row] + key_at, v[row] + value_at, decay[row] + head * FACTORS, beta[row] + head};
  };
  const auto logged_token = [&](int n) {
    const float* entry = log[n < -seq.logged ? seq.pending + n - first_token : own_log + n];
    return Token{nullptr, entry + key_at, entry + logged_v + value_at, entry + logged_decay + head * FACTORS,
                 entry + logged_beta + head};
  };
  const auto fetch_from = [&](int first, Inputs& to) {
    const int warp = threadIdx.x / 32;
    if (first >= 0 && first + TOKENS <= seq.rows) {
#pragma unroll
      for (int i = 0; i < TOKENS; i += WARPS) fetch(to, i + warp, computed_token(first + i + warp), columns);
    } else {
#pragma unroll 1
      for (int n = first + warp; n < min(first + TOKENS, seq.rows); n += WARPS)
        fetch(to, n - first, n < 0 ? logged_token(n) : computed_token(n), columns);
    }
    commit_copies();
  };
  // The blocks that share an input leave it to the first of them.
  const auto write_log = [&](const Inputs& in, int t, float* entry) {
#pragma unroll 1
    for (int i = threadIdx.x; left == 0 && i < KEY_DIM; i += THREADS) {
      if (head % group == 0) entry[key_at + i] = in.k[t].of[i % DELTA_CHAINS][i / DELTA_CHAINS];
      if (FACTORS > 1) entry[logged_decay + head * FACTORS + i] = in.decays[t].of[i % DELTA_CHAINS][i / DELTA_CHAINS];
    }
    if (threadIdx.x < columns) entry[logged_v + value_at + threadIdx.x] = in.v[t][threadIdx.x];
    if (left > 0 || threadIdx.x > 0) return;
    if (FACTORS == 1) entry[logged_decay + head] = in.decay[t];
    entry[logged_beta + head] = in.beta[t];
  };
  const auto store_output = [&](int n, float sum) {
    if (state.column < columns) store(out[seq.first_row + n][value_at + state.column], sum);
  };

  Shared& shared = shared_memory<Shared>();
  await_inputs();
#pragma unroll
  for (int i = 0; i < EACH; i++) state.rows[i] = fresh || !has_panel ? 0 : stored[i * ROW_STRIDE];
  fetch_from(first_token, shared.buffers[0]);
  const int store_before = stores && seq.log >= 0 && pending > 0 ? -seq.logged : seq.rows;

  int reading = 0;
#pragma unroll 1
  for (int first = first_token; first < seq.rows; first += TOKENS) {
    const Inputs& in = shared.buffers[reading];
    reading ^= 1;
    await_copies<0>();
    __syncthreads();  // these tokens have arrived, and every warp has finished with the other buffer
    fetch_from(first + TOKENS, shared.buffers[reading]);
    const int count = min(TOKENS, seq.rows - first);
#pragma unroll 1
    for (int t = max(-first, 0); seq.log >= 0 && t < count; t++) write_log(in, t, log[own_log + first + t]);

    // Prefill takes several tokens without a branch or a store. The compiler then interleaves the end of each token
    // with the start of the next, which hides the latency of the chains. Each chain's thread stores one token's output.
    int t = 0;
#pragma unroll 1
    for (; first >= 0 && seq.log < 0 && t + DELTA_CHAINS <= count; t += DELTA_CHAINS) {
      float results[DELTA_CHAINS];
#pragma unroll
      for (int i = 0; i < DELTA_CHAINS; i++) results[i] = state.advance(in, t + i);
      float own = 0;
#pragma unroll
      for (int i = 0; i < DELTA_CHAINS; i++) {
        const float sum = sum_chains(results[i]);
        if (i == state.chain) own = sum;
      }
      store_output(first + t + state.chain, own);
    }
#pragma unroll 1
    for (; t < count; t++) {
      if (first + t == store_before) store_state();
      const float sum = sum_chains(state.advance(in, t));
      if (state.chain == 0 && first + t >= 0) store_output(first + t, sum);
    }
  }
  if (stores && seq.log < 0) store_state();
}
