// Part of tree_streamed.cu: a warp's running softmax over one item. As in softmax.py, there is a
// line for each head of each query, and scores are in base 2. A thread has two lines, its rows.

constexpr float NO_PEAK = -1e30f;       // finite, since a query may see none of the keys
constexpr float LEAST_WEIGHT = 1e-30f;  // to divide by, for the same reason
constexpr int NO_POSITION = 1 << 30;
constexpr int UNUSED = -1;
constexpr int IN_OUT = 1 << 30;  // marks a place in `out`, as against one among the partials

// Of a thread's sums in a product: see wgmma.py.
__device__ int row_of(int sum) { return sum / 2 % 2; }
__device__ int column_of(int sum) { return sum / 4 * 8 + lane() % 4 * 2 + sum % 2; }

// The four threads of a line each give a word to each, so that they can load or store 16 bytes.
__device__ void transpose(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    bool is_high = lane() & bit;
    UNROLL for (int low = 0; low < 4; low++) {
      if (low & bit) continue;
      u32 taken = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[low + bit], bit);
      words[low] = is_high ? taken : words[low];
      words[low + bit] = is_high ? words[low + bit] : taken;
    }
  }
}

using Scores = float[KEYS / 2];

struct Softmax {
  u32 queries[SIZE / 4];
  float totals[SIZE / 2] = {};

  // By row. The four threads of a line agree on its peak, and each has a part of its weight.
  float peaks[2] = {NO_PEAK, NO_PEAK};
  float weights[2] = {};
  int oldest[2];
  int last_seen[2];
  int places[2];  // where the results go

  float scale;

  __device__ Softmax(const Job& job, const Item& item, int first_line) : scale(job.scale) {
    const uint4* cells[2];
    bool is_used[2];
    UNROLL for (int row = 0; row < 2; row++) {
      int line = first_line + 8 * row + lane() / 4;
      int head = kv_head() * HEADS_PER_KV + line % HEADS_PER_KV;
      is_used[row] = line / HEADS_PER_KV < item.count;
      Query query = {0, NO_POSITION, 0};
      if (is_used[row]) query = queries_of(job, item)[line / HEADS_PER_KV];
      oldest[row] = is_used[row] ? query.position - WINDOW + 1 : 0;
      last_seen[row] = min(query.position, item.end - 1);
      int own = query.token * QUERY_HEADS + head;
      cells[row] = reinterpret_cast<const uint4*>(job.q + own * SIZE);

      const int* bounds = job.partial_bounds + query.token;
      bool is_lone = job.out && bounds[1] - bounds[0] == 1;
      int place = is_lone ? IN_OUT + own : query.partial * QUERY_HEADS + head;
      places[row] = is_used[row] ? place : UNUSED;
    }
    await_inputs();
    uint4 loaded[SIZE / 32][2] = {};
    UNROLL for (int part = 0; part < SIZE / 32; part++) {
      UNROLL for (int row = 0; row < 2; row++) {
        if (is_used[row]) loaded[part][row] = cells[row][4 * part + lane() % 4];
      }
    }
    UNROLL for (int part = 0; part < SIZE / 32; part++) {
      UNROLL for (int row = 0; row < 2; row++) {
        uint4 four = loaded[part][row];
        u32 words[4] = {four.x, four.y, four.z, four.w};
        transpose(words);
        UNROLL for (int i = 0; i < 4; i++) queries[8 * part + 2 * i + row] = words[i];
      }
    }
  }

  // Adds the block of keys from that position on.
  __device__ void add(const Stage& stage, int first) {
    Scores scores = {};
    find_scores(stage.keys, scores);
    float cap = SOFTCAP;
    if (cap > 0) {
      UNROLL for (float& score : scores) score = 2 * sigmoid(2 * scale / cap * score) - 1;  // tanh
    }
    hide_unseen(first, scores);
    float factor = LOG2_E * (cap > 0 ? cap : scale);
    raise_peaks(scores, factor);

    u32 shares[KEYS / 4];
    UNROLL for (int i = 0; i < KEYS / 2; i += 2) {
      float low = power_of_two(scores[i] * factor - peaks[row_of(i)]);
      float high = power_of_two(scores[i + 1] * factor - peaks[row_of(i)]);
      weights[row_of(i)] += low + high;
      shares[i / 2] = pair(low, high);
    }
    add_values(stage.values, shares);
  }

  __device__ void find_scores(const Block& keys, Scores& scores) {
    u64 right = describe(keys);
    pin(queries);
    begin_products();
    UNROLL for (int i = 0; i < SIZE / 16; i++) {
      score(scores, queries + 4 * i, moved(right, i / 4 * sizeof(keys[0]) + i % 4 * 32), i > 0);
    }
    commit_products();
    await_products();
    pin(scores);
  }

  __device__ void hide_unseen(int first, Scores& scores) const {
    bool sees_end = first + KEYS - 1 <= min(last_seen[0], last_seen[1]);
    bool sees_start = !WINDOW || first >= max(oldest[0], oldest[1]);
    if (__all_sync(ALL_LANES, sees_start && sees_end)) return;
    UNROLL for (int i = 0; i < KEYS / 2; i++) {
      int position = first + column_of(i);
      bool is_seen = position <= last_seen[row_of(i)] && (!WINDOW || position >= oldest[row_of(i)]);
      scores[i] = is_seen ? scores[i] : __uint_as_float(0xff800000);  // minus infinity
    }
  }

  // Earlier terms shrink to the new peaks.
  __device__ void raise_peaks(const Scores& scores, float factor) {
    float tops[2] = {scores[0], scores[2]};
    UNROLL for (int i = 0; i < KEYS / 2; i++) tops[row_of(i)] = max(tops[row_of(i)], scores[i]);
    float shrinks[2];
    UNROLL for (int row = 0; row < 2; row++) {
      float top = max(tops[row], __shfl_xor_sync(ALL_LANES, tops[row], 1));
      top = max(top, __shfl_xor_sync(ALL_LANES, top, 2));
      float peak = max(peaks[row], top * factor);
      shrinks[row] = power_of_two(peaks[row] - peak);
      weights[row] *= shrinks[row];
      peaks[row] = peak;
    }
    UNROLL for (int i = 0; i < SIZE / 2; i++) totals[i] *= shrinks[row_of(i)];
  }

  __device__ void add_values(const Block& values, u32 (&shares)[KEYS / 4]) {
    u64 right = describe(values, sizeof(values[0]));
    pin(totals);
    pin(shares);
    begin_products();
    UNROLL for (int i = 0; i < KEYS / 16; i++) {
      weigh(totals, shares + 4 * i, moved(right, 16 * i * SLAB_BYTES));
    }
    commit_products();
    await_products();
    pin(totals);
  }

  __device__ void store(const Job& job) {
    UNROLL for (int row = 0; row < 2; row++) {
      float weight = weights[row] + __shfl_xor_sync(ALL_LANES, weights[row], 1);
      weight += __shfl_xor_sync(ALL_LANES, weight, 2);
      bool is_used = places[row] != UNUSED;
      if (!__any_sync(ALL_LANES, is_used)) continue;
      float inverse = reciprocal(max(weight, LEAST_WEIGHT));
      bool is_lone = places[row] >= IN_OUT;
      int place = is_lone ? places[row] - IN_OUT : places[row];
      Float16* to = (is_lone ? job.out : job.means) + place * SIZE;
      uint4* cells = reinterpret_cast<uint4*>(to) + lane() % 4;
      UNROLL for (int part = 0; part < SIZE / 32; part++) {
        u32 words[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const float* two = totals + 16 * part + 4 * i + 2 * row;
          words[i] = pair(two[0] * inverse, two[1] * inverse);
        }
        transpose(words);
        if (is_used) cells[4 * part] = {words[0], words[1], words[2], words[3]};
      }
      if (is_used && !is_lone && lane() % 4 == 0) job.scales[place] = {peaks[row], weight};
    }
  }
};
