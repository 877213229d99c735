// Part of streamed.cu: what becomes of a warp's sums. wgmma.py says which thread has which.

__device__ int first_output(Place place, int warp) {
  return place.line_tile * TILE_OUTPUTS + warp * WARP_OUTPUTS;
}

// The scales and biases of a thread's sums. Only a tile's first piece adds the biases.
struct Factors {
  float biases[2];
  float line_scales[2];
  float token_scales[(TOKENS + 31) / 32];  // Each lane keeps one token's in 32.

  __device__ Factors(const Job& job, Place place, int warp) {
    UNROLL for (int row = 0; row < 2; row++) {
      int output = first_output(place, warp) + lane() / 4 + (GATED ? 0 : 8 * row);
      int line = min(output, job.outputs - 1) + (GATED ? row * job.outputs : 0);
      biases[row] = job.bias && place.step == 0 ? to_float(job.bias[line]) : 0;
      line_scales[row] = job.line_scales ? job.line_scales[line] : 1;
    }
    await_inputs();
    UNROLL for (int first = 0; first < TOKENS; first += 32) {
      int token = min(place.token_tile * TOKENS + first + lane(), job.tokens - 1);
      if (ROUNDED) token_scales[first / 32] = __ldcg(job.token_scales + token);
    }
  }

  __device__ void apply(Sums& sums) const {
    UNROLL for (int i = 0; i < TOKENS / 2; i++) {
      int row = i / 2 % 2;
      float scale = line_scales[row];
      if (ROUNDED) {
        int keeper = i / 4 % 4 * 8 + lane() % 4 * 2 + i % 2;
        scale *= __shfl_sync(ALL_LANES, token_scales[i / 16], keeper);
      }
      sums[i] = sums[i] * scale + biases[row];
    }
  }
};

__device__ float gate(const Job& job, float x) {
  return x * sigmoid(x * (job.gate_linear + job.gate_cubic * x * x));
}

// From two tokens of a line in each thread, to two lines of a token.
__device__ u32 transposed(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

// Where a thread stores. Of each 8 tokens it has one, and some neighbouring outputs.
struct Output {
  Float16* cells;
  int tokens;  // that exist, from the thread's first on

  __device__ Output(const Job& job, Place place, int warp) {
    int token = place.token_tile * TOKENS + lane() / 4;
    int output = first_output(place, warp);
    int q = lane() % 4;
    tokens = warp < TILE_WARPS && output < job.outputs ? job.tokens - token : 0;
    cells = job.out + u64(token) * job.outputs + output + (GATED ? 2 * q : q % 2 * 8 + q / 2 * 4);
    pin(tokens);
  }

  // The warp stores 8 tokens' results, from four sums in each thread.
  __device__ void store(const Job& job, int token, const float* sums) const {
    Float16* to = cells + u32(token * job.outputs);
    if (GATED) {
      u32 results = transposed(pair(gate(job, sums[0]) * sums[2], gate(job, sums[1]) * sums[3]));
      if (token < tokens) *reinterpret_cast<u32*>(to) = results;
      return;
    }

    // Neighbours swap, so that each has four outputs of one row.
    u32 first = transposed(pair(sums[0], sums[1]));
    u32 second = transposed(pair(sums[2], sums[3]));
    bool is_odd = lane() % 2;
    u32 swapped = __shfl_xor_sync(ALL_LANES, is_odd ? first : second, 1);
    uint2 results = is_odd ? make_uint2(swapped, second) : make_uint2(first, swapped);
    if (token < tokens && !job.adds) *reinterpret_cast<uint2*>(to) = results;
    // The L2 cache adds, so nothing waits for a load. No other thread adds to these cells.
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %3, 0;"
                 " @adds red.global.add.noftz.v2." FLOAT16 "x2 [%0], {%1, %2}; }"
                 ::"l"(to), "r"(results.x), "r"(results.y), "r"(int(token < tokens && job.adds)));
  }
};

// Partials pass between running blocks, so they bypass the L1 cache.
__device__ void send(uint4* cell, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
               ::"l"(cell), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w) : "memory");
}

__device__ void receive(const uint4* cell, u32 (&words)[4]) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(cell) : "memory");
}

// How a tile is cut among neighbouring crews. Each block sends its piece's sums, in units of 16
// tokens. Those that have no tile left then share the units, and add each up in a fixed order.
//
// There are no flags to wait for. A word of the partials is UNSENT until it is sent, and again once
// it has been read. No rounding gives those bits, not even a NaN's.
struct Cut {
  static constexpr u32 UNSENT = 0xffffffff;
  static constexpr int UNITS = TOKENS / 16;
  static constexpr int SLOT_CELLS = WARPS * UNITS * 32;  // Each block has two slots.

  int pieces;
  int finishers;   // the first so many pieces' blocks
  int own;         // which piece this block has
  int first_cell;  // of this thread, in the first slot of the first piece's block
  // 1 if that block began in an earlier tile, and so sends to its second slot. The other pieces'
  // blocks all begin in this one.
  int late;

  __device__ Cut(const Job& job, u32 first_step, int warp) {
    bool is_in_wave = first_step < wave_steps(job);
    // These count from the end of the waves.
    u32 tile_start = is_in_wave ? 0 : first_step - wave_steps(job);
    u32 tile_end = tile_start + job.tile_steps;
    u32 shared_steps = job.all_steps - wave_steps(job);
    int first_crew = tile_start / job.share_steps;
    int last_crew = (tile_end - 1) / job.share_steps;
    bool last_goes_on = min((last_crew + 1) * job.share_steps, shared_steps) > tile_end;
    pieces = is_in_wave ? 1 : last_crew - first_crew + 1;
    finishers = pieces - last_goes_on;
    own = this_crew() - first_crew;
    int first_block = first_crew * CREW_BLOCKS + place_in_crew();
    first_cell = 2 * first_block * SLOT_CELLS + warp * UNITS * 32 + lane();
    late = first_crew * job.share_steps < tile_start;
    pin(pieces);
    pin(finishers);
  }

  __device__ uint4* cell(const Job& job, int piece, int unit) const {
    int slot = piece == 0 ? late : 2 * piece * CREW_BLOCKS;
    return job.partials + (first_cell + slot * SLOT_CELLS + unit * 32);
  }

  __device__ void join(const Job& job, const Sums& sums, const Output& output) const {
    UNROLL for (int unit = 0; unit < UNITS; unit++) {
      const float* s = sums + 8 * unit;
      uint4 words = {pair(s[0], s[1]), pair(s[2], s[3]), pair(s[4], s[5]), pair(s[6], s[7])};
      send(cell(job, own, unit), words);
    }
    if (own >= finishers) return;
    // As many units at once as the registers hold, since each round waits for the L2 cache.
    if (pieces == 2) {
      finish<2, (UNITS < 8 ? UNITS : 8)>(job, output);
    } else {
      finish<MOST_PIECES, (UNITS + 3) / 4>(job, output);
    }
  }

  template <int PIECES, int AT_ONCE>
  __device__ void finish(const Job& job, const Output& output) const {
    NO_UNROLL for (int first = own; first < UNITS; first += AT_ONCE * finishers) {
      u32 words[AT_ONCE][PIECES][4] = {};
      u32 largest;
      do {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          int unit = first + i * finishers;
          UNROLL for (int piece = 0; piece < PIECES; piece++) {
            if (unit < UNITS && piece < pieces) receive(cell(job, piece, unit), words[i][piece]);
          }
        }
        largest = 0;
        UNROLL for (auto& by_piece : words) {
          UNROLL for (auto& four : by_piece) {
            largest = max(max(largest, max(four[0], four[1])), max(four[2], four[3]));
          }
        }
      } while (__any_sync(ALL_LANES, largest == UNSENT));

      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        int unit = first + i * finishers;
        if (unit < UNITS) add_up(job, unit, words[i], output);
      }
    }
  }

  template <int PIECES>
  __device__ void add_up(const Job& job, int unit, u32 (&words)[PIECES][4], Output output) const {
    float sums[8] = {};
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
      UNROLL for (int i = 0; i < 8; i++) sums[i] += to_float(words[piece][i / 2] >> i % 2 * 16);
      if (piece < pieces) send(cell(job, piece, unit), {UNSENT, UNSENT, UNSENT, UNSENT});
    }
    output.store(job, 16 * unit, sums);
    output.store(job, 16 * unit + 8, sums + 4);
  }
};
