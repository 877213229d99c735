// A product in which the weights stream through shared memory without a pause. See streamed.py.
//
// Lines take the tensor cores' side of 64, and tokens the side of any width. A warp has two sets of
// 8 lines, its rows. In a gated matrix the first is the gate's, and the second what it multiplies.
//
// Capital names that no file defines come from `_program` there, and from `Program.source`.
// WIDENED says that the weights are quantised strips, and ROUNDED that the inputs are float8.
#include "hopper/floats.cuh"

constexpr int HALVES = GATED ? 2 : 1;
constexpr int WARP_OUTPUTS = 16 / HALVES;
constexpr int TILE_OUTPUTS = TILE_WARPS * WARP_OUTPUTS;  // Any further warps' sums are dropped.

struct Job {
  TensorMap inputs;
  TensorMap weights;
  TensorMap scales;
  Float16* out;
  const Float16* bias;
  const float* line_scales;
  const float* token_scales;
  uint4* partials;
  int tokens;
  int outputs;  // half of the lines, if they are gated
  int token_tiles;
  int line_tiles;  // each as high as a crew's blocks together
  int tile_steps;
  int wave_steps;
  int all_steps;
  int share_steps;
  int scale_columns;  // that share a strip's 16 words of scales
  int adds;           // whether `out` is a residual
  float gate_linear;
  float gate_cubic;
};

#include "linear/streamed_pieces.cuh"

using Inputs = char[SLABS][TOKENS][SLAB_BYTES];
using Sums = float[TOKENS / 2];

#if WIDENED
#include "linear/streamed_strips.cuh"
#else
#include "linear/streamed_plain.cuh"
#endif
#include "linear/streamed_results.cuh"

// Inputs come from the L2 cache, and so need fewer stages. They use the ring's barriers.
static_assert(INPUT_STAGES <= STAGES);
struct Shared {
  Inputs inputs[INPUT_STAGES];
  Ring<Weights> ring;
};

__device__ int next_input_stage(int stage) { return stage + 1 < INPUT_STAGES ? stage + 1 : 0; }

// Weights are constant, so these copies begin while the kernel ahead still runs.
__device__ void copy_all_weights(const Job& job, Ring<Weights>& ring) {
  Turn turn;
  bool is_read_once = job.token_tiles == 1;
  int copied = 0;
  NO_UNROLL for (Piece piece(job); piece.exists(); piece.advance(job)) {
    Place place = piece.place(job);
    NO_UNROLL for (int left = piece.steps(job); left > 0; left--) {
      if (copied++ == EARLY_STAGES) await_inputs();
      ring.empty[turn.stage].wait(turn.lap_before());
      ring.full[turn.stage].arrive_and_expect(sizeof(Weights) / WARPS * TILE_WARPS);
      ring.stages[turn.stage].copy(job, place, ring.full[turn.stage], is_read_once);
      place.step++;
      turn.advance();
    }
  }
}

// Each block of a pair reads half of the tokens, for both.
__device__ void copy_inputs(const Job& job, Place place, Inputs& inputs, Barrier& full) {
  // A lone block's lines of missing tokens keep what they held, which spoils only their own sums.
  full.arrive_and_expect(SLABS * (PAIRED ? TOKENS : min(job.tokens, TOKENS)) * SLAB_BYTES);
  int token = place_in_crew() * (TOKENS / 2);
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    int2 corner = {place.token_tile * TOKENS + token, (place.step * SLABS + slab) * SLAB_BYTES};
    if (PAIRED) {
      job.inputs.copy_to_pair(inputs[slab][token], corner, full);
    } else {
      job.inputs.copy(inputs[slab], corner, full);
    }
  }
}

__device__ void copy_all_inputs(const Job& job, Shared& shared) {
  Ring<Weights>& ring = shared.ring;
  Turn turn;
  Turn replaced = {STAGES - INPUT_STAGES, turn.lap_before()};  // INPUT_STAGES turns behind
  int input_stage = 0;
  job.inputs.prefetch();
  NO_UNROLL for (Piece piece(job); piece.exists(); piece.advance(job)) {
    Place place = piece.place(job);
    int left = piece.steps(job);
    await_inputs();  // Only the first piece waits, and its divisions are done by then.
    NO_UNROLL for (; left > 0; left--) {
      ring.empty[replaced.stage].wait(replaced.lap);
      copy_inputs(job, place, shared.inputs[input_stage], ring.full[turn.stage]);
      place.step++;
      turn.advance();
      replaced.advance();
      input_stage = next_input_stage(input_stage);
    }
  }

  // A block must stay until the other has last touched its barriers.
  NO_UNROLL for (int left = PAIRED ? INPUT_STAGES : 0; left > 0; left--) {
    ring.empty[replaced.stage].wait(replaced.lap);
    replaced.advance();
  }
}

// Adds so many steps' products to the sums.
__device__ void add_steps(Shared& shared, Turn& turn, int& input_stage, int count, Sums& sums) {
  Ring<Weights>& ring = shared.ring;
  int warp = this_warp();
  // A product that reads registers must end within its turn of the loop: see hazard.py.
  constexpr int LEFT_RUNNING = WIDENED ? 0 : 1;
  int running = -1;  // the stage of that product
  pin(sums);
  NO_UNROLL for (int step = 0; step < count; step++) {
    ring.full[turn.stage].wait(turn.lap);
    ring.stages[turn.stage].multiply(shared.inputs[input_stage], warp, sums);
    await_products<LEFT_RUNNING>();
    int finished = LEFT_RUNNING ? running : turn.stage;
    if (finished >= 0) ring.empty[finished].arrive_in_crew();
    running = turn.stage;
    turn.advance();
    input_stage = next_input_stage(input_stage);
  }
  if (LEFT_RUNNING) {
    await_products();
    ring.empty[running].arrive_in_crew();
  }
  pin(sums);
}

__device__ void multiply_tiles(const Job& job, Shared& shared) {
  int warp = this_warp();
  Turn turn;
  int input_stage = 0;
  for (Piece piece(job); piece.exists(); piece.advance(job)) {
    // All that the tile's end needs is worked out first, when there is time for it.
    Place place = piece.place(job);
    Cut cut(job, piece.start - place.step, warp);
    Output output(job, place, warp);
    Factors factors(job, place, warp);

    Sums sums = {};
    add_steps(shared, turn, input_stage, piece.steps(job), sums);
    if (ROUNDED || job.bias || job.line_scales) factors.apply(sums);
    if (cut.pieces == 1) {
      UNROLL for (int token = 0; token < TOKENS; token += 8) {
        output.store(job, token, sums + token / 2);
      }
    } else {
      cut.join(job, sums, output);
    }
  }
}

extern "C" __global__ void __maxnreg__(FIRST_REGISTERS) streamed(const __grid_constant__ Job job) {
  constexpr int FIRST_COPIER = 32 * WARPS;
  release_next();
  if (threadIdx.x == FIRST_COPIER) job.weights.prefetch();
  Shared& shared = shared_memory<Shared>();
  shared.ring.set_up(2);  // One thread copies weights, and one inputs.
  if (this_warp() < WARPS) {
    take_registers();
    multiply_tiles(job, shared);
  } else {
    give_up_registers();
    if (threadIdx.x == FIRST_COPIER) copy_all_weights(job, shared.ring);
    if (threadIdx.x == FIRST_COPIER + 32) copy_all_inputs(job, shared);
  }
}
