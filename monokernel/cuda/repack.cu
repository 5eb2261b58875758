// Rearranges one matrix from GGUF blocks into units (unit.cuh) at load time. No code or scale is requantized.
#include "unit.cuh"

template <class G>
struct Packer {
  using U = Unit<G>;
  const Repack& job;
  int row, first_col;  // this lane's low row, and the unit's first input
  u8* unit;
  float gain;

  // The block that holds input `col` of the unit, or null in the padding, which packs as zeros.
  INLINE const u8* block(int high, int col) const {
    if (row + 8 * high >= job.rows || first_col + col >= job.cols) return nullptr;
    return job.source +
           (u64(row + 8 * high) * (job.cols / G::kWeights) + (first_col + col) / G::kWeights) * G::kBytes;
  }
  INLINE u32& code_word(int word) const {
    return *reinterpret_cast<u32*>(unit + word / 4 * 512 + lane_id() * 16 + word % 4 * 4);
  }
  INLINE u32& scale_word(int word) const {
    return *reinterpret_cast<u32*>(unit + U::scales_at(lane_id() / 4, word / 4) + word % 4 * 4);
  }

  // One row's two codes of pair n, the second shifted left by `apart`.
  INLINE u32 two_codes(int high, int n, int apart) const {
    const int col = n / 4 * 32 + lane_id() % 4 * 8 + n % 4 * 2;
    const u8* b = block(high, col);
    if (!b) return 0;
    if constexpr (U::kFloat)
      return to_half2(G::scale(b) * gain, G::scale(b + G::kBytes) * gain);
    else
      return G::code(b, col % G::kWeights) | G::code(b, col % G::kWeights + 1) << apart;
  }

  INLINE void pack_codes() const {
    u32 word = 0, extras = 0;
#pragma unroll 4
    for (int n = 0; n < 32; ++n) {
      if constexpr (U::kFloat) {
        code_word(2 * n) = two_codes(0, n, 16);
        code_word(2 * n + 1) = two_codes(1, n, 16);
      } else if constexpr (G::kBits == 8) {
        code_word(n) = two_codes(0, n, 8) | two_codes(1, n, 8) << 16;
      } else {
        if constexpr (G::kTable) {
          word |= (two_codes(0, n, 4) | two_codes(1, n, 4) << 8) << n % 2 * 16;
        } else {
          const u32 low = two_codes(0, n, 16) * U::kLowStep, high = two_codes(1, n, 16) * U::kHighStep;
          word |= rotate_left((low & kLowNibbles) | (high & kHighNibbles), n % 2 * 8);
          extras |= rotate_left((low & U::kLowExtras) | (high & U::kHighExtras), U::extra_rotation(n));
        }
        if (n % 2) code_word(n / 2) = word, word = 0;
        if (U::kExtraBits && (n + 1) % U::kPairsPerExtraWord == 0)
          code_word(U::extra_word(n)) = extras, extras = 0;
      }
    }
  }

  INLINE half2 two_scales(int col) const {
    const u8 *low = block(0, col), *high = block(1, col);
    return to_half2(low ? G::scale(low) * gain : 0.0f, high ? G::scale(high) * gain : 0.0f);
  }
  INLINE half2 two_minima(int col, float low_factor, float high_factor) const {
    const u8 *low = block(0, col), *high = block(1, col);
    return to_half2(low ? G::minimum(low) * gain * low_factor : 0.0f,
                    high ? G::minimum(high) * gain * high_factor : 0.0f);
  }
  // Bytes for both rows at input `col`, then for both rows one group on.
  template <class Read>
  INLINE u32 four_bytes(int col, Read read) const {
    u32 word = 0;
    for (int i = 0; i < 4; ++i)
      if (const u8* b = block(i % 2, col)) word |= u32(read(b, col + i / 2 * 32)) << 8 * i;
    return word;
  }

  // The four lanes of one g share its words.
  INLINE void pack_scales() const {
    const int t = lane_id() % 4;
    for (int word = t; word < U::kScaleWords; word += 4) {
      if constexpr (U::kSupers == 0) {
        scale_word(word) = word < 8
                               ? two_scales(word * 32)
                               : two_minima((word - 8) * 32, U::kLowStep * 0x1p-24f, U::kHighStep * 0x1p-24f);
      } else if (word < 4 || U::kScales == Scales::Sub16) {
        scale_word(word) =
            four_bytes(t * 64 + word / 4 * 16, [](const u8* b, int i) { return G::sub_scale(b, i) + 128; });
      } else {
        scale_word(word) = four_bytes(t * 64, [](const u8* b, int i) { return G::sub_minimum(b, i); });
      }
    }
    if (t < U::kSupers)
      *reinterpret_cast<half2*>(unit + U::kSupersAt + t * 32 + lane_id() / 4 * 4) =
          t == 0 ? two_scales(0) : two_minima(0, 1.0f, 1.0f);
  }
};

template <int Type = 0>
constexpr bool host_agrees_on_unit_bytes() {
  if constexpr (Type == kTypes)
    return true;
  else
    return Unit<Gguf<Type>>::kBytes == kUnitBytes[Type] && host_agrees_on_unit_bytes<Type + 1>();
}
static_assert(host_agrees_on_unit_bytes());

// Raises the matrix's table entry to the largest value that the gain must keep within f16.
extern "C" __global__ void measure(const __grid_constant__ Repack job) {
  u32 peak = 0;
  with_type<kAllTypes>(job.type, [&](auto g) {
    using G = decltype(g);
    // A BlockMin minimum is stored times at most 2^-17.
    constexpr float kMinimumFactor = G::kScales == Scales::BlockMin ? 0x1p-17f : 1.0f;
    const u64 blocks = u64(job.rows) * (job.cols / G::kWeights);
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < blocks; i += gridDim.x * blockDim.x) {
      const u8* b = job.source + i * G::kBytes;
      peak = max(peak, __float_as_uint(fabsf(G::scale(b))));
      peak = max(peak, __float_as_uint(fabsf(G::minimum(b)) * kMinimumFactor));
    }
  });
  atomicMax(job.entry, (peak & 0x7f800000) | job.type);
}

// One warp packs one unit.
extern "C" __global__ void repack(const __grid_constant__ Repack job) {
  const int units_per_tile = ceil_div(job.cols, kUnitCols);
  const int index = blockIdx.x * (blockDim.x / 32) + warp_id(), tile = index / units_per_tile;
  if (tile * kTile >= job.rows) return;
  with_type<kAllTypes>(job.type, [&](auto g) {
    using G = decltype(g);
    const Packer<G> packer{job, tile * kTile + lane_id() / 4, index % units_per_tile * kUnitCols,
                           job.tape + job.places[index], gain(*job.entry)};
    packer.pack_codes();
    packer.pack_scales();
  });
}
