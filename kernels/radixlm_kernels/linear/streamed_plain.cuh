// Part of streamed.cu: one step's weights, of a plain matrix in the same type as its inputs.

struct Weights {
  char lines[16 * WARPS][SLAB_BYTES];

  __device__ void copy(const Job& job, Place place, Barrier& full, bool is_read_once) {
    int4 corner = {place.line_tile * TILE_WARPS, 0, 0, place.step * SLAB_BYTES};
    job.weights.copy(lines, corner, full, is_read_once);
  }

  __device__ void multiply(const Inputs& inputs, int warp, Sums& sums) const {
    u64 left = describe(lines[warp / 4 * 64]);
    u64 right = describe(inputs);
    begin_products();
    UNROLL for (int depth = 0; depth < SLAB_BYTES; depth += 32) {
      product(sums, moved(left, depth), moved(right, depth));
    }
    commit_products();
  }
};
