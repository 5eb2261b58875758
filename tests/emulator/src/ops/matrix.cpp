// Tensor-core products and their fragment loads.
//
// Every fragment register is an 8-row tile: lane 4r + q holds quarter q of row r. So a register's plane, read
// as plain memory, is that tile in row-major order.
//
//   A: register i is rows 8 (i % 2) onward (m16), and the (i / 2)th slice of K
//   B: register i is the 8 columns as rows, and the ith slice of K
//   C: 32-bit register i, lane 4r + q, is row 8 (i / 2) + r, column 2q + i % 2
#include "machine/access.h"
#include "ops/formats.h"
#include "ops/lanewise.h"

namespace {

// An input format: the elements in a tile's row, and how a plane becomes numbers.
struct Halves {
  using Value = float;
  static constexpr int kRow = 8;
  static void unpack(const u32* cells, float* out, bool) { unpack_halves(cells, out); }
};

struct Brains {
  using Value = float;
  static constexpr int kRow = 8;
  static void unpack(const u32* cells, float* out, bool) { unpack_brains(cells, out); }
};

struct TensorFloats {
  using Value = float;
  static constexpr int kRow = 4;
  static void unpack(const u32* cells, float* out, bool) {
    for (int i = 0; i < kLanes; ++i) out[i] = std::bit_cast<float>(cells[i] & 0xffffe000);
  }
};

template <int kBits>
struct Integers {
  using Value = s32;
  static constexpr int kEach = 32 / kBits, kRow = 4 * kEach;
  static void unpack(const u32* cells, s32* out, bool is_signed) {
    s32 sign = is_signed << (kBits - 1);
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < kEach; ++i)
        out[lane * kEach + i] = (s32(cells[lane] >> i * kBits & ((1 << kBits) - 1)) ^ sign) - sign;
  }
};

enum Option : u32 { kSignedA = 1, kSignedB = 2, kSaturate = 4, kHalfC = 8, kHalfD = 16 };

void require_whole_warp(const Warp& warp, const Inst& inst, Mask lanes) {
  if (lanes != kAllLanes)
    warp.fault(inst, first_lane(lanes), CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergent barrier",
               format("a matrix instruction needs all 32 lanes, but only 0x%08x are alive", lanes));
}

// Operands: D, A, B, C. The products are summed in f32 before C is added; the hardware's sum is a little
// wider.
template <class In, int kTiles, int kSlices>
void mma(Warp& warp, const Inst& inst, Mask lanes) {
  using T = typename In::Value;
  typedef T Row __attribute__((vector_size(8 * sizeof(T))));
  require_whole_warp(warp, inst, lanes);
  ++inst.counts.mma_instructions, ++warp.launch->progress;
  const Operand *a_regs = &inst.op[inst.results], *b_regs = a_regs + kTiles * kSlices,
                *c_regs = b_regs + kSlices;

  alignas(64) T tile[8 * In::kRow], sums[kTiles][64];
  Row b[kSlices][In::kRow];
  for (int slice = 0; slice < kSlices; ++slice) {
    In::unpack(warp.cells(b_regs[slice]), tile, inst.mode & kSignedB);
    for (int k = 0; k < In::kRow; ++k)
      for (int column = 0; column < 8; ++column) b[slice][k][column] = tile[column * In::kRow + k];
  }
  for (int t = 0; t < kTiles; ++t) {
    Row rows[8] = {};
    for (int slice = 0; slice < kSlices; ++slice) {
      In::unpack(warp.cells(a_regs[slice * kTiles + t]), tile, inst.mode & kSignedA);
      for (int k = 0; k < In::kRow; ++k)
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) rows[row] += tile[row * In::kRow + k] * b[slice][k];
    }
    memcpy(sums[t], rows, sizeof rows);

    T c[64];
    if constexpr (std::is_same_v<T, float>)
      if (inst.mode & kHalfC) unpack_halves(warp.cells(c_regs[t]), c);
    if (!(inst.mode & kHalfC)) {
      const u32 *even = warp.cells(c_regs[2 * t]), *odd = warp.cells(c_regs[2 * t + 1]);
      for (int lane = 0; lane < kLanes; ++lane)
        c[2 * lane] = get<T>(even, lane), c[2 * lane + 1] = get<T>(odd, lane);
    }
    if (inst.mode & kSaturate) {
      for (int i = 0; i < 64; ++i)
        sums[t][i] = std::clamp<s64>(s64(sums[t][i]) + s64(c[i]), INT32_MIN, INT32_MAX);
    } else {
      for (int i = 0; i < 64; ++i) sums[t][i] += c[i];
    }
  }
  for (int t = 0; t < kTiles; ++t) {
    if constexpr (std::is_same_v<T, float>)
      if (inst.mode & kHalfD) pack_halves(sums[t], warp.cells(inst.op[t]));
    if (inst.mode & kHalfD) continue;
    for (int i = 0; i < 2; ++i)
      produce(warp, inst, 2 * t + i, lanes, [&](int lane) { return sums[t][2 * lane + i]; });
  }
}

template <class In>
Handler mma_of_shape(int m, int k) {
  if (m == 8) return k == In::kRow ? mma<In, 1, 1> : nullptr;
  return k == In::kRow ? mma<In, 2, 1> : k == 2 * In::kRow ? mma<In, 2, 2> : nullptr;
}

Inst& emit_aligned(Decoder& d, Handler run, const std::vector<Operand>& results,
                   const std::vector<Operand>& sources) {
  d.need_one({"sync"}), d.need_one({"aligned"});
  if (!run) d.refuse();
  Inst& inst = d.emit(run, results, sources);
  inst.flow = Flow::Collective;
  return inst;
}

void decode_mma(Decoder& d) {
  constexpr std::pair<int, int> kShapes[] = {{16, 4},  {16, 8}, {16, 16}, {16, 32},
                                             {16, 64}, {8, 16}, {8, 32}};
  auto [m, k] =
      kShapes[d.need_one({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64", "m8n8k16", "m8n8k32"})];
  d.need_one({"row"}), d.need_one({"col"});
  Type out = d.take_type(), a = d.take_type(), b = d.take_type(), c = d.take_type();
  Handler run = a == kF16                     ? mma_of_shape<Halves>(m, k)
                : a.kind == Type::BFloat      ? mma_of_shape<Brains>(m, k)
                : a.kind == Type::TensorFloat ? mma_of_shape<TensorFloats>(m, k)
                : a.bits == 8                 ? mma_of_shape<Integers<8>>(m, k)
                : a.bits == 4                 ? mma_of_shape<Integers<4>>(m, k)
                                              : nullptr;
  std::vector<Operand> results, sources;
  for (const Arg& element : d.elements(0)) results.push_back(d.result(element));
  for (size_t i = 1; i <= 3; ++i)
    for (const Arg& element : d.elements(i)) sources.push_back(d.source(element, i == 3 ? c : kU32));
  emit_aligned(d, run, results, sources).mode =
      (a.kind == Type::Signed) * kSignedA | (b.kind == Type::Signed) * kSignedB |
      d.take("satfinite") * kSaturate | (c == kF16) * kHalfC | (out == kF16) * kHalfD;
}

void transpose(u16 (&tile)[8][8]) {
  for (int row = 0; row < 8; ++row)
    for (int column = 0; column < row; ++column) std::swap(tile[row][column], tile[column][row]);
}

constexpr u32 kRowBytes = 16, kTransposed = 8;  // the rest of the mode is the number of tiles

// ldmatrix and stmatrix. Operands: the tiles, then the address. Lane 8t + r gives the address of tile t's row
// r.
template <Use kUse>
void move_tiles(Warp& warp, const Inst& inst, Mask lanes) {
  require_whole_warp(warp, inst, lanes);
  u32 tiles = inst.mode % kTransposed;
  Mask rows = kAllLanes >> (kLanes - 8 * tiles);
  Access access(warp, inst, rows, kRowBytes, kUse);
  if (access.shared != rows)
    warp.fault(inst, first_lane(rows & ~access.shared), CUDA_ERROR_ILLEGAL_ADDRESS, "out of bounds",
               "a matrix row must be in shared memory");
  access.record(warp, inst, kRowBytes, kRowBytes, kUse);
  for (u32 t = 0; t < tiles; ++t) {
    u16 tile[8][8];
    if (kUse == Use::Write)
      memcpy(tile, warp.cells(inst.op[t]), sizeof tile);
    else
      for (int row = 0; row < 8; ++row) memcpy(tile[row], access.host[8 * t + row], kRowBytes);
    if (inst.mode & kTransposed) transpose(tile);
    if (kUse == Use::Read)
      memcpy(warp.cells(inst.op[t]), tile, sizeof tile);
    else
      for (int row = 0; row < 8; ++row) memcpy(access.host[8 * t + row], tile[row], kRowBytes);
  }
}

void decode_tiles(Decoder& d, bool is_load) {
  d.need_one({"m8n8"}), d.need_one({"b16"}), d.need_one({"x1", "x2", "x4"});
  Decoder::Pointer pointer = d.pointer(is_load, d.take_space());
  std::vector<Operand> tiles;
  for (const Arg& element : d.elements(!is_load))
    tiles.push_back(is_load ? d.result(element) : d.source(element));
  u32 count = tiles.size();
  if (!is_load) tiles.push_back(pointer.base);
  Inst& inst = is_load ? emit_aligned(d, move_tiles<Use::Read>, tiles, {pointer.base})
                       : emit_aligned(d, move_tiles<Use::Write>, {}, tiles);
  inst.mode = count | d.take("trans") * kTransposed;
  inst.space = pointer.space;
  inst.address[0] = pointer.at(count);
}

void movmatrix(Warp& warp, const Inst& inst, Mask lanes) {
  require_whole_warp(warp, inst, lanes);
  u16 tile[8][8];
  memcpy(tile, warp.cells(inst.op[1]), sizeof tile);
  transpose(tile);
  memcpy(warp.cells(inst.op[0]), tile, sizeof tile);
}

}  // namespace

void mma_m16n8k16(Warp& warp, const Inst& inst, Mask lanes) { mma<Halves, 2, 2>(warp, inst, lanes); }

bool decode_matrix(Decoder& d) {
  if (d.opcode == "mma") {
    decode_mma(d);
  } else if (d.opcode == "ldmatrix" || d.opcode == "stmatrix") {
    decode_tiles(d, d.opcode == "ldmatrix");
  } else if (d.opcode == "movmatrix") {
    d.need_one({"m8n8"}), d.need_one({"trans"}), d.need_one({"b16"});
    emit_aligned(d, movmatrix, {d.result(0)}, {d.source(1)});
  } else {
    return false;
  }
  return true;
}
