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
  int tile_steps;
  int all_steps;
  int block_steps;
  int scale_columns;  // that share a strip's 16 words of scales
  int adds;           // whether `out` is a residual
  float gate_linear;
  float gate_cubic;
};

// One of the steps, which are numbered as [line tile, token tile, step].
struct Place {
  int line_tile;
  int token_tile;
  int step;

  __device__ Place(const Job& job, u32 index)
      : line_tile(index / job.tile_steps / job.token_tiles),
        token_tile(index / job.tile_steps % job.token_tiles),
        step(index % job.tile_steps) {}

  __device__ void advance(const Job& job) {
    if (++step < job.tile_steps) return;
    step = 0;
    if (++token_tile < job.token_tiles) return;
    token_tile = 0;
    line_tile++;
  }
};

using Inputs = char[SLABS][TOKENS][SLAB_BYTES];
using Sums = float[TOKENS / 2];

#if WIDENED
#include "linear/streamed_strips.cuh"
#else
#include "linear/streamed_plain.cuh"
#endif
#include "linear/streamed_results.cuh"

// Inputs come from the L2 cache, and so need fewer stages. They use the ring's barriers.
struct Shared {
  Inputs inputs[INPUT_STAGES];
  Ring<Weights> ring;
};

__device__ int next_input_stage(int stage) { return stage + 1 < INPUT_STAGES ? stage + 1 : 0; }

// Weights are constant, so these copies begin while the kernel ahead still runs.
__device__ void copy_all_weights(const Job& job, Ring<Weights>& ring, int start, int end) {
  Place place(job, start);
  Turn turn;
  u64 policy = cache_policy(job.token_tiles == 1);
  NO_UNROLL for (int index = start; index < end; index++) {
    if (index - start == EARLY_STAGES) await_inputs();
    ring.empty[turn.stage].wait(turn.lap_before());
    ring.full[turn.stage].arrive_and_expect(sizeof(Weights) / WARPS * TILE_WARPS);
    ring.stages[turn.stage].copy(job, place, ring.full[turn.stage], policy);
    place.advance(job);
    turn.advance();
  }
}

__device__ void copy_all_inputs(const Job& job, Shared& shared, int start, int end) {
  Place place(job, start);
  Turn turn;
  Turn replaced = {STAGES - INPUT_STAGES, turn.lap_before()};  // INPUT_STAGES turns behind
  int input_stage = 0;
  job.inputs.prefetch();
  await_inputs();
  NO_UNROLL for (int index = start; index < end; index++) {
    Barrier& full = shared.ring.full[turn.stage];
    shared.ring.empty[replaced.stage].wait(replaced.lap);
    // The lines of missing tokens keep what they held, which spoils only their own sums.
    full.arrive_and_expect(SLABS * min(job.tokens, TOKENS) * SLAB_BYTES);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      int2 corner = {place.token_tile * TOKENS, (place.step * SLABS + slab) * SLAB_BYTES};
      job.inputs.copy(shared.inputs[input_stage][slab], corner, full);
    }
    place.advance(job);
    turn.advance();
    replaced.advance();
    input_stage = next_input_stage(input_stage);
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
    if (finished >= 0) ring.empty[finished].arrive();
    running = turn.stage;
    turn.advance();
    input_stage = next_input_stage(input_stage);
  }
  if (LEFT_RUNNING) {
    await_products();
    ring.empty[running].arrive();
  }
  pin(sums);
}

__device__ void multiply_tiles(const Job& job, Shared& shared, int start, int end) {
  int warp = this_warp();
  Turn turn;
  int input_stage = 0;
  for (int index = start; index < end;) {
    // All that the tile's end needs is worked out first, when there is time for it.
    Place place(job, index);
    int steps = min(end - index, job.tile_steps - place.step);
    Cut cut(job, index - place.step, warp);
    Output output(job, place, warp);
    Factors factors(job, place, warp);

    Sums sums = {};
    add_steps(shared, turn, input_stage, steps, sums);
    factors.apply(sums);
    if (cut.pieces == 1) {
      UNROLL for (int token = 0; token < TOKENS; token += 8) {
        output.store(job, token, sums + token / 2);
      }
    } else {
      cut.join(job, sums, output);
    }
    index += steps;
  }
}

extern "C" __global__ void __maxnreg__(FIRST_REGISTERS) streamed(const __grid_constant__ Job job) {
  constexpr int FIRST_COPIER = 32 * WARPS;
  release_next();
  if (threadIdx.x == FIRST_COPIER) job.weights.prefetch();
  Shared& shared = shared_memory<Shared>();
  shared.ring.set_up(2);  // One thread copies weights, and one inputs.
  int start = blockIdx.x * job.block_steps;
  int end = min(start + job.block_steps, job.all_steps);
  if (this_warp() < WARPS) {
    take_registers();
    multiply_tiles(job, shared, start, end);
  } else {
    give_up_registers();
    if (threadIdx.x == FIRST_COPIER) copy_all_weights(job, shared.ring, start, end);
    if (threadIdx.x == FIRST_COPIER + 32) copy_all_inputs(job, shared, start, end);
  }
}
