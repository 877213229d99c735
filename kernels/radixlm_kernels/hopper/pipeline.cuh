// How a block's warps hand data on: copiers fill the stages of a ring in shared memory, and the
// tensor cores empty them. NVIDIA's PTX manual defines each instruction.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int WARPS = 4 * GROUPS;  // that multiply. The four after them copy.
constexpr int SLAB_BYTES = 128;    // of each line, in a tile that the tensor cores read

__device__ int lane() { return threadIdx.x % 32; }

// By the shuffle the compiler knows that all lanes agree, and keeps addresses in uniform registers.
__device__ int this_warp() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

__device__ u32 shared_address(const void* cell) { return __cvta_generic_to_shared(cell); }

// A crew is one block, or a pair that can reach each other's shared memory.
constexpr bool PAIRED = CREW_BLOCKS == 2;
__device__ int this_crew() { return blockIdx.x / CREW_BLOCKS; }
__device__ int place_in_crew() { return blockIdx.x % CREW_BLOCKS; }

// As in launch.py.
__device__ void release_next() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void await_inputs() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COPIER_REGISTERS));
}

__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Opens once for each lap of the ring, when all have arrived and all expected bytes are there.
struct Barrier {
  u64 state;

  __device__ u32 address() const { return shared_address(this); }

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // The calling warp arrives once.
  __device__ void arrive() {
    if (lane() == 0) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
    }
  }

  // The same, and at the other block's barrier too if there is a pair.
  __device__ void arrive_in_crew() {
    arrive();
    if (PAIRED && lane() == 0) {
      asm volatile("{ .reg .u32 other; mapa.shared::cluster.u32 other, %0, %1;"
                   " mbarrier.arrive.shared::cluster.b64 _, [other]; }"
                   ::"r"(address()), "r"(place_in_crew() ^ 1) : "memory");
    }
  }

  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(address()), "r"(bytes) : "memory");
  }

  // The calling thread arrives when its own copies have.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Laps are told apart only as odd or even, so no thread may be two ahead.
  __device__ void wait(int lap) {
    asm volatile("{ .reg .pred open;"
                 " again: mbarrier.try_wait.parity.shared.b64 open, [%0], %1; @!open bra again; }"
                 ::"r"(address()), "r"(lap) : "memory");
  }
};

// The block's shared memory. Slabs in it must lie at multiples of 1,024 bytes.
template <class Shared> __device__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  // Without the shuffle the compiler would work the address out again in every loop.
  u32 address = __shfl_sync(ALL_LANES, shared_address(memory), 0);
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

template <class Stage> struct Ring {
  Stage stages[STAGES];
  Barrier full[STAGES];   // Copiers arrive here,
  Barrier empty[STAGES];  // and every multiplying warp of the crew here.

  // Every thread of the block must call it.
  __device__ void set_up(int copiers) {
    if (threadIdx.x < STAGES) {
      full[threadIdx.x].init(copiers);
      empty[threadIdx.x].init(WARPS * CREW_BLOCKS);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // for the copy engine
    }
    __syncthreads();
    if (PAIRED) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
};

// Where one warp is in the ring.
struct Turn {
  int stage = 0;
  int lap = 0;

  __device__ int lap_before() const { return lap ^ 1; }  // At first, that one counts as over.

  __device__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      lap ^= 1;
    }
  }
};

// What is read under this policy leaves the L2 cache first, so that inputs, results and code stay.
__device__ u64 read_once() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Made by tensor_map.py.
struct alignas(64) TensorMap {
  u64 opaque[16];

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Begins to copy the box with that corner, whose sides come in torch's order. This is for what
  // many blocks read at once: with any cache policy, even the normal one, that is far slower.
  __device__ void copy(void* to, int2 corner, Barrier& full) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared_address(to)), "l"(this), "r"(corner.y), "r"(corner.x),
                   "r"(full.address()) : "memory");
  }

  // The same, to both blocks of a pair. Each one's barrier counts the bytes.
  __device__ void copy_to_pair(void* to, int2 corner, Barrier& full) const {
    constexpr unsigned short BOTH = 3;
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(to)), "l"(this), "r"(corner.y), "r"(corner.x),
                   "r"(full.address()), "h"(BOTH) : "memory");
  }

  // Copies a box of four sides, to this block alone. Only one that is read once gets a policy.
  __device__ void copy(void* to, int4 corner, Barrier& full, bool is_read_once) const {
#define COPY "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    asm volatile("{ .reg .pred once; setp.ne.b32 once, %8, 0;"
                 " @once " COPY ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 " @!once " COPY " [%0], [%1, {%2, %3, %4, %5}], [%6]; }"
                 ::"r"(shared_address(to)), "l"(this), "r"(corner.w), "r"(corner.z), "r"(corner.y),
                   "r"(corner.x), "r"(full.address()), "l"(read_once()), "r"(int(is_read_once))
                 : "memory");
#undef COPY
  }
};

// Describes swizzled slabs to the tensor cores, from this cell on. Only a product whose right side
// is transposed reads more than one, and `slab_stride` is the bytes from each to the next.
__device__ u64 describe(const void* cell, u64 slab_stride = 16) {
  constexpr u64 EIGHT_LINES = 8 * SLAB_BYTES;
  constexpr u64 SWIZZLED = 1ull << 62;
  return shared_address(cell) / 16 | slab_stride / 16 << 16 | EIGHT_LINES / 16 << 32 | SWIZZLED;
}

// The same description, so many bytes on.
__device__ u64 moved(u64 description, int bytes) { return description + bytes / 16; }

// Products run beside the warp's own code. Their registers may not be touched from `begin` until
// they are awaited.
__device__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LEFT_RUNNING = 0> __device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT_RUNNING) : "memory");
}

// Keeps the compiler from moving work on these values past this point, in either direction.
__device__ void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ void pin(u32& value) { asm volatile("" : "+r"(value) :: "memory"); }
__device__ void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <class Value, int COUNT> __device__ void pin(Value (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}
