// Runs tree attention's work list on Hopper, as tree_kernels.attend does. But a token's lone
// partial goes straight to `out`, unless a sink must be merged with it.
//
// Four warps gather keys and values into a ring, and run ahead from one item to the next. Two warp
// groups multiply. They share an item of more than 64 lines, and take smaller ones in turn.
//
// Capital names that no file defines come from tree_streamed.py, and from `Program.source`.
#include "hopper/floats.cuh"

constexpr int SIZE = 128;  // of a head
constexpr int KEYS = 64;   // of a block
constexpr int GROUP_LINES = 64;
constexpr int COPIER_WARPS = 4;
constexpr int QUERY_HEADS = KV_HEADS * HEADS_PER_KV;
constexpr int SLABS = SIZE * sizeof(Float16) / SLAB_BYTES;

// As in work_list.py.
struct Crew {
  int narrow_start, narrow_end, wide_start, wide_end, wide_turn;
};

struct Item {
  int row, start, end, first, count;
};

struct Query {
  int token, position, partial;
};

struct Job {
  const Float16* q;
  const Float16* keys;
  const Float16* values;
  const int* table;
  const int* plan;
  const int* partial_bounds;
  Float16* means;
  float2* scales;
  Float16* out;  // null if every partial is to be merged
  int table_width;
  float scale;
};

using Block = char[SLABS][KEYS][SLAB_BYTES];

struct Stage {
  Block keys;
  Block values;
};

// Heads vary fastest, so that the blocks that read one slot run together.
__device__ int kv_head() { return blockIdx.x % KV_HEADS; }

__device__ const Query* queries_of(const Job& job, const Item& item) {
  return reinterpret_cast<const Query*>(job.plan + item.first);
}

#include "attention/tree_softmax.cuh"

// Calls `visit` for each of the crew's items. Every warp goes through them alike.
template <class Visit> __device__ void for_each_item(const Job& job, Visit visit) {
  Crew crew = reinterpret_cast<const Crew*>(job.plan)[blockIdx.x / KV_HEADS];
  NO_UNROLL for (int turn = 0; turn < 2; turn++) {
    bool is_wide = turn == crew.wide_turn;
    int start = is_wide ? crew.wide_start : crew.narrow_start;
    int end = is_wide ? crew.wide_end : crew.narrow_end;
    NO_UNROLL for (int at = start; at < end; at += sizeof(Item) / sizeof(int)) {
      Item item = *reinterpret_cast<const Item*>(job.plan + at);
      if (WINDOW) {
        // An advanced plan's items start too early, at cells that may no longer be valid.
        int earliest = NO_POSITION;
        for (int i = lane(); i < item.count; i += 32) {
          earliest = min(earliest, queries_of(job, item)[i].position);
        }
        item.start = max(item.start, __reduce_min_sync(ALL_LANES, earliest) - WINDOW + 1);
      }
      visit(item);
    }
  }
}

// Begins to copy 16 bytes, or to write so many zeros.
__device__ void copy_piece(u32 to, const char* from, bool is_wanted) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               ::"r"(to), "l"(from), "r"(is_wanted ? 16 : 0), "l"(read_once()) : "memory");
}

__device__ const char* head_in(const Float16* pool, u32 slot) {
  constexpr u32 SLOT_BYTES = KV_HEADS * SIZE * sizeof(Float16);
  return reinterpret_cast<const char*>(pool + kv_head() * SIZE) + u64(slot) * SLOT_BYTES;
}

// One warp copies a block, with eight lanes to a key. Each lane has the slots of two of the keys.
// Zeros follow the last key, since what a stage held might be a NaN, which no mask stops.
__device__ void copy_block(const Job& job, Stage& stage, const u32 (&slots)[2], int count) {
  int piece = lane() % 8;
  const Float16* keys = job.keys + 8 * piece;
  const Float16* values = job.values + 8 * piece;
  UNROLL for (int first = 0; first < KEYS; first += 4) {
    int key = first + lane() / 8;
    u32 slot = __shfl_sync(ALL_LANES, slots[first / 32], key);
    int swizzled = piece ^ (first % 8 + lane() / 8);
    u32 line = shared_address(stage.keys[0][lane() / 8]) + 16 * swizzled + first * SLAB_BYTES;
    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      u32 to = line + slab * KEYS * SLAB_BYTES;
      copy_piece(to, head_in(keys, slot) + slab * SLAB_BYTES, key < count);
      copy_piece(to + sizeof(Block), head_in(values, slot) + slab * SLAB_BYTES, key < count);
    }
  }
}

__device__ void prefetch_head(const char* head) {
  UNROLL for (int slab = 0; slab < SLABS; slab++) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(head + slab * SLAB_BYTES));
  }
}

// The copying warps take blocks in turn, so that each has time to fetch its slots.
__device__ void copy_items(const Job& job, Ring<Stage>& ring) {
  int until_own = this_warp() - WARPS;
  bool has_waited = false;
  Turn turn;
  for_each_item(job, [&](const Item& item) {
    const int* row = job.table + u64(item.row) * job.table_width;
    NO_UNROLL for (int first = item.start; first < item.end; first += KEYS, turn.advance()) {
      if (until_own-- > 0) continue;
      until_own = COPIER_WARPS - 1;
      u32 slots[2];
      UNROLL for (int i = 0; i < 2; i++) slots[i] = row[min(first + 32 * i + lane(), item.end - 1)];
      if (!has_waited) {
        // This step's own keys are not yet written, so until then only the L2 cache is asked.
        UNROLL for (u32 slot : slots) {
          prefetch_head(head_in(job.keys, slot));
          prefetch_head(head_in(job.values, slot));
        }
        await_inputs();
        has_waited = true;
      }
      ring.empty[turn.stage].wait(turn.lap_before());
      copy_block(job, ring.stages[turn.stage], slots, item.end - first);
      // They are in shared memory by then, so no fence is needed before the tensor cores read.
      ring.full[turn.stage].arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// While one group turns scores into shares, the tensor cores work for the other.
__device__ void attend(const Job& job, Ring<Stage>& ring, Turn& turn, Item item, int first_line) {
  Softmax softmax(job, item, first_line);
  NO_UNROLL for (int first = item.start; first < item.end; first += KEYS, turn.advance()) {
    ring.full[turn.stage].wait(turn.lap);
    softmax.add(ring.stages[turn.stage], first);
    ring.empty[turn.stage].arrive();
  }
  softmax.store(job);
}

// Lets the other group's item go by. Without the waits this one could get two laps ahead.
__device__ void pass(Ring<Stage>& ring, Turn& turn, Item item) {
  NO_UNROLL for (int first = item.start; first < item.end; first += KEYS, turn.advance()) {
    ring.full[turn.stage].wait(turn.lap);
    ring.empty[turn.stage].arrive();
  }
}

__device__ void attend_items(const Job& job, Ring<Stage>& ring) {
  int warp = this_warp();
  int next_group = 0;  // to take a small item
  Turn turn;
  for_each_item(job, [&](const Item& item) {
    bool is_shared = item.count * HEADS_PER_KV > GROUP_LINES;
    if (is_shared || next_group == warp / 4) {
      attend(job, ring, turn, item, 16 * (is_shared ? warp : warp % 4));
    } else {
      pass(ring, turn, item);
    }
    next_group ^= !is_shared;
  });
  await_inputs();  // Even with no work: the next kernel waits for this one alone.
}

extern "C" __global__ void __maxnreg__(FIRST_REGISTERS)
tree_streamed(const __grid_constant__ Job job) {
  release_next();
  Ring<Stage>& ring = shared_memory<Ring<Stage>>();
  ring.set_up(32);  // One warp fills a stage.
  if (this_warp() < WARPS) {
    take_registers();
    attend_items(job, ring);
  } else {
    give_up_registers();
    copy_items(job, ring);
  }
}
