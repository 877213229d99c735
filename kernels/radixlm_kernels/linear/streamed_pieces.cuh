// Part of streamed.cu: which steps a block takes. streamed_plan.py says how they are dealt.

__device__ int this_crew() { return blockIdx.x >> (crew_blocks() - 1); }

// One step of the block's own lines.
struct Place {
  int line_tile;
  int token_tile;
  int step;
};

// The crew's steps in one tile, and then in its next.
struct Piece {
  u32 start;  // among all steps
  u32 end;    // of the crew's last piece

  __device__ static u32 share_start(const Job& job) {
    return job.wave_steps + this_crew() * job.share_steps;
  }

  __device__ Piece(const Job& job)
      : start(job.wave_steps ? this_crew() * job.tile_steps : share_start(job)),
        end(min(share_start(job) + job.share_steps, job.all_steps)) {}

  __device__ bool exists() const { return start < end; }

  __device__ int steps(const Job& job) const {
    return min(end - start, job.tile_steps - start % job.tile_steps);
  }

  __device__ void advance(const Job& job) {
    if (start >= job.wave_steps) {
      start += steps(job);
      return;
    }
    int crews = gridDim.x >> (crew_blocks() - 1);
    start += crews * job.tile_steps;
    if (start >= job.wave_steps) start = share_start(job);
  }

  // Of its first step. Tiles are numbered as [band, line tile, token tile in the band].
  __device__ Place place(const Job& job) const {
    u32 tile = start / job.tile_steps;
    u32 band_tiles = job.band * job.line_tiles;
    int first_token_tile = tile / band_tiles * job.band;
    u32 within = tile % band_tiles;
    u32 width = min(job.token_tiles - first_token_tile, job.band);
    int line_tile = within / width * crew_blocks() + place_in_crew();
    return {line_tile, first_token_tile + int(within % width), int(start % job.tile_steps)};
  }
};
