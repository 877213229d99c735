// Part of streamed.cu: one step's weights, of a quantised matrix. strips.py has their layout and
// its letters. They widen to the same values as in widening.py, which explains the constants.

enum class Kind { int4, int8, fp8, mxfp4, nvfp4 };

static_assert(TILE_WARPS == WARPS);

constexpr int STEP_COLUMNS = SLABS * 64;
constexpr int FIELDS = KIND == Kind::int8 || KIND == Kind::fp8 ? 2 : 4;  // in 16 bits
constexpr int CHUNK_COLUMNS = 16 * FIELDS;
constexpr int CHUNKS = STEP_COLUMNS / CHUNK_COLUMNS;

constexpr u32 BOTH_HALVES = 0x00010001;
constexpr u32 SIGNS = 0x80008000;

__device__ u32 twice(float value) { return pair(value, value); }

__device__ u32 centred_integers(u32 word, int field, u32 scale) {
  constexpr u32 FACTOR = (IS_BFLOAT16 ? 0x7D80 : 0x7800) * BOTH_HALVES;
  constexpr int BITS = 16 / FIELDS;
  int low_bit = BITS * field % 8;
  u32 pairs = word >> (BITS * field - low_bit) & ((1 << BITS) - 1 << low_bit) * BOTH_HALVES;
  u32 smaller = FACTOR - (low_bit << (IS_BFLOAT16 ? 7 : 10)) * BOTH_HALVES;
  u32 zeros = __byte_perm(scale, 0, 0x4040);  // the lowest byte, in both halves
  return multiply_add_pairs(pairs, smaller, multiply_add_pairs(zeros, FACTOR + SIGNS, SIGNS));
}

__device__ u32 float8s(u32 word, int field) {
  u32 high_bytes = word << (8 - 8 * field);
  return (high_bytes & SIGNS) | (high_bytes >> 4 & 0x07F007F0);
}

__device__ u32 float4s(u32 word, int field) {
  u32 moved = field < 3 ? __funnelshift_r(word, word, 3 * field) : (word & 0x001B001B) * 0x4108;
  return moved & 0x81C081C0;
}

// Two neighbouring weights, without their line's own scale.
__device__ u32 widen(u32 word, int field, u32 scale) {
  if (KIND == Kind::mxfp4) {
    return multiply_add_pairs(float4s(word, field), scale * 0x00800080, SIGNS);
  }
  if (KIND == Kind::nvfp4) {
    float tiny = __uint_as_float(int(scale << 24) >> 4 & 0x87F00000);
    return multiply_add_pairs(float4s(word, field), twice(tiny * 0x1p120f * 0x1p118f), SIGNS);
  }
  u32 values = KIND == Kind::fp8 ? float8s(word, field) : centred_integers(word, field, scale);
  return multiply_add_pairs(values, twice(__uint_as_float(scale)), SIGNS);
}

// Left to itself the compiler may read single words, whose banks would clash.
__device__ uint4 read_whole(const uint4& cell) {
  uint4 words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(&cell)) : "memory");
  return words;
}

// The gate's strips come first. Two warps share one of them, and the one that it multiplies.
struct Weights {
  uint4 words[WARPS][CHUNKS][32];
  u32 scales[WARPS][SCALE_WORDS];

  __device__ void copy(const Job& job, Place place, Barrier& full, bool is_read_once) {
    int strip = place.line_tile * (WARPS / HALVES);
    int first_scale = u32(place.step * STEP_COLUMNS) / job.scale_columns * 16;
    job.weights.copy(words, {0, 0, strip, place.step * CHUNKS * 64}, full, is_read_once);
    job.scales.copy(scales, {0, 0, strip, first_scale}, full, false);  // Steps share lines of them.
  }

  // For the thread's line in that strip, and a column of the step.
  __device__ u32 scale(int strip, int r, int column) const {
    int g = lane() / 4;
    int chunk = column / CHUNK_COLUMNS;
    int byte = column / 32 % 2 * 2 + r;
    if (KIND == Kind::mxfp4) return scales[strip][chunk * 8 + g] >> 8 * byte & 255;
    if (KIND == Kind::nvfp4) return scales[strip][chunk * 16 + g * 2 + column / 16 % 2] >> 8 * byte;
    int group = column * (SCALE_WORDS / 16) / STEP_COLUMNS;
    return scales[strip][group * 16 + g * 2 + r];
  }

  // The thread's operands for one slab, as [8 columns, row].
  __device__ void widen_slab(int slab, int warp, u32 (&operands)[16]) const {
    UNROLL for (int first = 0; first < 64; first += CHUNK_COLUMNS) {
      uint4 four;
      UNROLL for (int row = 0; row < 2; row++) {
        int strip = GATED ? warp / 2 + row * (WARPS / 2) : warp;
        int r = GATED ? warp % 2 : row;
        int chunk = (64 * slab + first) / CHUNK_COLUMNS;
        if (GATED || row == 0) four = read_whole(words[strip][chunk][lane()]);
        u32 by_half[2] = {r ? four.y : four.x, r ? four.w : four.z};
        UNROLL for (int eighth = 0; eighth < 2 * FIELDS; eighth++) {
          int column = first + 8 * eighth;
          u32 own_scale = scale(strip, r, 64 * slab + column);
          operands[column / 4 + row] = widen(by_half[eighth / FIELDS], eighth % FIELDS, own_scale);
        }
      }
    }
  }

  // While one warp group widens, the tensor cores work for another.
  __device__ void multiply(const Inputs& inputs, int warp, Sums& sums) const {
    u32 operands[SLABS][16];
    UNROLL for (int slab = 0; slab < SLABS; slab++) widen_slab(slab, warp, operands[slab]);
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      u64 right = describe(inputs[slab]);
      pin(operands[slab]);
      begin_products();
      UNROLL for (int i = 0; i < 4; i++) {
        product(sums, operands[slab] + 4 * i, moved(right, 32 * i));
      }
      commit_products();
    }
  }
};
