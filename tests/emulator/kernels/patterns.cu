// Correct synchronisation patterns. test_races.py runs each as it is, and then with one thing taken away.
// Each is launched with 2 blocks of 64 threads, zeroed `flags` and `data`, and a read-only `input`.
#define PATTERN(name) \
  extern "C" __global__ void name(unsigned* flags, unsigned* data, const unsigned* input, unsigned* out)
#define PTX(...) asm volatile(__VA_ARGS__ : "memory")
#define STORE(how, p, v) PTX("st." how ".u32 [%0], %1;" ::"l"(p), "r"(v))
#define ADD(how, p) PTX("red." how ".add.u32 [%0], 1;" ::"l"(p))
#define LOAD(how, p)                                    \
  [&] {                                                 \
    unsigned v;                                         \
    PTX("ld." how ".u32 %0, [%1];" : "=r"(v) : "l"(p)); \
    return v;                                           \
  }()
#define FENCE(how) PTX("fence." how ";" ::)
#define COPY(to, from) PTX("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared(to)), "l"(from))
#define COMMIT() PTX("cp.async.commit_group;" ::)
#define WAIT(groups) PTX("cp.async.wait_group " #groups ";" ::)
#define TID threadIdx.x

using Barrier = unsigned long long;

__device__ unsigned shared(const void* p) { return __cvta_generic_to_shared(p); }
__device__ void init(Barrier& b, unsigned count) {
  PTX("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared(&b)), "r"(count));
}
__device__ void arrive(Barrier& b) {
  PTX("{.reg .b64 s; mbarrier.arrive.shared.b64 s, [%0];}" ::"r"(shared(&b)));
}
__device__ void wait(Barrier& b, unsigned parity) {
  PTX("{.reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L;}" ::"r"(shared(&b)),
      "r"(parity));
}
__device__ void bulk_copy(void* to, const void* from, unsigned bytes, Barrier& b) {
  PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared(&b)), "r"(bytes));
  PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared(to)),
      "l"(from), "r"(bytes), "r"(shared(&b)));
}

PATTERN(message) {
  if (TID) return;
  if (blockIdx.x == 0) {
    data[0] = 7;
    STORE("release.gpu", flags, 1);
  } else {
    while (!LOAD("acquire.gpu", flags)) continue;
    out[0] = LOAD("weak", data);
  }
}

PATTERN(fenced_message) {
  if (TID) return;
  if (blockIdx.x == 0) {
    data[0] = 7;
    FENCE("acq_rel.gpu");
    ADD("relaxed.gpu", flags);
  } else {
    while (!LOAD("relaxed.gpu", flags)) continue;
    FENCE("sc.gpu");
    out[0] = LOAD("weak", data);
  }
}

// The flag is set by an atomic that could have acquired the first block's message.
PATTERN(relay) {
  if (TID) return;
  if (blockIdx.x == 0) {
    data[0] = 7;
    STORE("release.gpu", flags, 1);
    STORE("relaxed.gpu", flags + 1, 1);
  } else {
    while (!LOAD("relaxed.gpu", flags + 1)) continue;
    unsigned old = 0;
    PTX("atom.relaxed.gpu.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(flags));
    FENCE("acq_rel.gpu");
    out[0] = LOAD("weak", data) + old;
  }
}

PATTERN(grid_barrier) {
  data[blockIdx.x * 64 + TID] = TID;
  __syncthreads();  // before
  if (TID == 0) {
    ADD("release.gpu", flags);
    while (LOAD("relaxed.gpu", flags) < gridDim.x) continue;
    LOAD("acquire.gpu", flags);
  }
  __syncthreads();  // after
  out[blockIdx.x * 64 + TID] = data[(1 - blockIdx.x) * 64 + TID];
}

// A word that carries its own tag needs no fence.
PATTERN(tagged_word) {
  if (TID) return;
  unsigned long long word = 1ull << 32 | 7;
  if (blockIdx.x == 0) {
    PTX("st.relaxed.gpu.b64 [%0], %1;" ::"l"(data), "l"(word));
  } else {
    do PTX("ld.relaxed.gpu.b64 %0, [%1];" : "=l"(word) : "l"(data));
    while (word >> 32 != 1);
    out[0] = word + LOAD("weak", data);
  }
}

PATTERN(lock) {
  if (TID % 16) return;
  while (atomicCAS(flags, 0, 1)) continue;
  __threadfence();  // acquire
  data[0] += 1;
  __threadfence();  // release
  atomicExch(flags, 0);
}

PATTERN(histogram) { atomicAdd(&data[TID % 4], 1); }

PATTERN(neighbouring_bytes) { reinterpret_cast<char*>(data)[blockIdx.x * 64 + TID] = TID; }

PATTERN(one_value_from_a_warp) {
  if (TID < 32) data[blockIdx.x] = 5;
}

PATTERN(block_exchange) {
  __shared__ unsigned tile[64];
  for (int round = 0; round < 2; ++round) {
    STORE("weak", tile + TID, round);
    __syncthreads();  // filled
    out[blockIdx.x * 64 + TID] += LOAD("weak", tile + 63 - TID);
    __syncthreads();  // drained
  }
}

PATTERN(warp_exchange) {
  __shared__ unsigned tile[64];
  tile[TID] = TID;
  __syncwarp();
  out[blockIdx.x * 64 + TID] = LOAD("weak", tile + (TID ^ 17));
}

PATTERN(named_barrier) {
  __shared__ unsigned tile[32];
  if (TID < 32) {
    tile[TID] = TID;
    PTX("bar.arrive 1, 64;" ::);
  } else {
    PTX("bar.sync 1, 64;" ::);
    out[blockIdx.x * 64 + TID] = LOAD("weak", tile + TID - 32);
  }
}

PATTERN(async_copy) {
  __shared__ alignas(16) unsigned tiles[2][256];
  for (int round = 0; round < 2; ++round) {
    COPY(tiles[0] + 4 * TID, input + 4 * TID);
    COMMIT();
    COPY(tiles[1] + 4 * TID, input + 4 * TID);
    COMMIT();
    WAIT(1);
    out[blockIdx.x * 64 + TID] += LOAD("weak", tiles[0] + 4 * TID);
    WAIT(0);
    __syncthreads();  // filled
    out[blockIdx.x * 64 + TID] += LOAD("weak", tiles[1] + 255 - TID);
    __syncthreads();  // drained
  }
}

PATTERN(async_copy_with_mbarrier) {
  __shared__ alignas(16) unsigned tile[256];
  __shared__ Barrier full;
  if (TID == 0) init(full, 64);
  __syncthreads();
  COPY(tile + 4 * TID, input + 4 * TID);
  PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared(&full)));
  wait(full, 0);
  out[blockIdx.x * 64 + TID] = LOAD("weak", tile + 255 - TID);
}

PATTERN(bulk_ring) {
  __shared__ alignas(16) unsigned tile[32];
  __shared__ Barrier full, empty;
  if (TID == 0) {
    init(full, 1);
    init(empty, 32);
    FENCE("proxy.async");  // initialised
  }
  __syncthreads();
  for (int round = 0; round < 3; ++round) {
    if (TID == 0) {
      if (round) wait(empty, round - 1 & 1);
      if (round) FENCE("proxy.async.shared::cta");
      bulk_copy(tile, input + 32 * round, sizeof tile, full);
      wait(full, round & 1);
    } else if (TID >= 32) {
      wait(full, round & 1);  // consumer
      out[blockIdx.x * 64 + TID] += LOAD("weak", tile + TID - 32);
      arrive(empty);
    }
  }
}

PATTERN(bulk_copy_of_fresh_data) {
  __shared__ alignas(16) unsigned tile[64];
  __shared__ Barrier full;
  if (TID == 0) {
    init(full, 1);
    FENCE("mbarrier_init.release.cluster");
  }
  data[blockIdx.x * 64 + TID] = TID;
  FENCE("proxy.async.global");
  __syncthreads();
  if (TID == 0) bulk_copy(tile, data + blockIdx.x * 64, sizeof tile, full);
  wait(full, 0);
  out[blockIdx.x * 64 + TID] = tile[TID];
}
