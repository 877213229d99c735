// Part of streamed.cu: which steps a block takes. streamed_plan.py says how they are dealt.
//
// Lone blocks have no waves and no bands. They serve the steps that decode few rows, where more
// divisions ahead of the first copy would show.

// Tiles are numbered as [band, line tile, token tile in the band]. So a wave reads few tokens, and
// those stay in the L2 cache for the next.
constexpr u32 BAND = PAIRED ? 4 : 1;

__device__ u32 wave_steps(const Job& job) { return PAIRED ? job.wave_steps : 0; }

__device__ u32 share_start(const Job& job) {
  return wave_steps(job) + this_crew() * job.share_steps;
}

// One step of the block's own lines.
struct Place {
  int line_tile;
  int token_tile;
  int step;
};

// The crew's steps in one tile, and then in its next.
struct Piece {
  u32 start;      // among all steps
  u32 share_end;  // where the crew's last piece ends

  __device__ Piece(const Job& job)
      : start(wave_steps(job) ? this_crew() * job.tile_steps : share_start(job)),
        share_end(min(share_start(job) + job.share_steps, job.all_steps)) {}

  __device__ bool exists() const { return start < share_end; }

  __device__ int steps(const Job& job) const {
    return min(share_end - start, job.tile_steps - start % job.tile_steps);
  }

  __device__ void advance(const Job& job) {
    if (start < wave_steps(job)) {
      start += gridDim.x / CREW_BLOCKS * job.tile_steps;
      if (start >= wave_steps(job)) start = share_start(job);
    } else {
      start += steps(job);
    }
  }

  // Of its first step.
  __device__ Place place(const Job& job) const {
    u32 tile = start / job.tile_steps;
    u32 band_tiles = BAND * job.line_tiles;
    u32 band_start = tile / band_tiles * BAND;
    u32 within = tile % band_tiles;
    u32 width = BAND == 1 ? 1 : min(job.token_tiles - band_start, BAND);
    int line_tile = within / width * CREW_BLOCKS + place_in_crew();
    int token_tile = band_start + within % width;
    return {line_tile, token_tile, int(start % job.tile_steps)};
  }
};
