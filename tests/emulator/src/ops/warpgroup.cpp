// wgmma: asynchronous products by four warps. Each warp multiplies its own 16 rows of A by all of B, as one
// mma.sync.m16n8k16 for each 8 columns.
//
// A product is computed when it is issued, but nothing may depend on that. Until the wait that covers it, a
// use of its registers is a fault (see watch.cpp), and so is a change to its shared memory.
#include "machine/access.h"
#include "ops/lanewise.h"

namespace {

constexpr u32 kRowBytes = sizeof(Product::Row::halves), kSigns = 0x80008000;

// The mode of an issue. The bits above these are N.
enum Option : u32 { kSharedA = 1, kNegateA = 2, kNegateB = 4, kTransposeA = 8, kTransposeB = 16, kN = 32 };

// An issue's operands. Its results are the fragments that the steps after it multiply.
enum Issue { kFragmentA = 0, kFragmentB = 4, kRegistersA = 6, kDescriptorA = 10, kDescriptorB, kScaleD };

// Where a matrix lies in shared memory. It is made of 8x8 core matrices, whose rows are 16 bytes.
struct Descriptor {
  u32 start, leading, stride;
  u32 pitch;  // of a core matrix's rows: the width of the swizzle, or 16 without one

  explicit Descriptor(u64 bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        pitch(bits >> 62 ? 256 >> (bits >> 62) : kRowBytes) {}

  // A row of the core matrix that is `mn`th along M or N and `k`th along K.
  u32 address(u32 mn, u32 k, u32 row, bool transposed) const {
    u32 across = pitch / kRowBytes;
    u32 core = across == 1  ? mn * stride + k * leading
               : transposed ? mn % across * kRowBytes + mn / across * leading + k * stride
                            : mn * stride + k * kRowBytes;
    u32 plain = start + core + row * pitch;
    return plain ^ (plain >> 7 & (across - 1)) << 4;
  }
};

// An operand that all lanes must agree on.
template <class T>
T uniform(const Warp& warp, const Inst& inst, int operand) {
  const u32* cells = warp.cells(inst.op[operand]);
  for (int lane = 1; lane < kLanes; ++lane)
    if (get<T>(cells, lane) != get<T>(cells, 0))
      misuse_wgmma(warp, inst, "the lanes of a warp give different descriptors or scale-d");
  return get<T>(cells, 0);
}

// The warps of a warpgroup do not wait for each other here. The first to come leaves a note for the rest.
void keep_in_step(Warp& warp, const Inst& inst, Mask lanes, u64 a = 0, u64 b = 0) {
  Block& block = *warp.block;
  if (lanes != kAllLanes || warp.index / kWarpgroup >= block.warps.size() / kWarpgroup)
    misuse_wgmma(warp, inst, "a wgmma instruction needs all 128 threads of a warpgroup");
  block.warpgroups.resize(block.warps.size() / kWarpgroup);
  Warpgroup& group = block.warpgroups[warp.index / kWarpgroup];
  size_t index = warp.products.instructions++ - group.retired;
  if (index == group.ahead.size()) group.ahead.push_back({&inst, a, b, warp.thread(0)});
  Warpgroup::Note& note = group.ahead[index];
  if (note.inst != &inst || note.a != a || note.b != b)
    misuse_wgmma(
        warp, inst,
        format("the warps of a warpgroup %s\n  ",
               note.inst == &inst ? "give different descriptors" : "execute different wgmma instructions") +
            warp.launch->describe(block.index, note.thread, *note.inst));
  if (++note.warps == kWarpgroup) group.ahead.pop_front(), ++group.retired;
}

// Appends `count` pairs of core matrices, from the `first` along M or N, to the product's rows.
void read_matrix(Warp& warp, const Inst& inst, u64 bits, u32 first, u32 count, bool transposed) {
  if (bits >> 49 & 7)
    warp.fault(inst, 0, CUDA_ERROR_ILLEGAL_INSTRUCTION, "unsupported PTX",
               "a matrix descriptor's base offset is not implemented");
  Descriptor descriptor(bits);
  auto& rows = warp.products.in_flight.back().rows;
  size_t begin = rows.size();
  rows.resize(begin + 16 * count);
  u32 low = ~0u, high = 0;
  for (u32 i = 0; i < 16 * count; ++i) {
    u32 address = rows[begin + i].address = descriptor.address(first + i / 16, i / 8 % 2, i % 8, transposed);
    low = std::min(low, address), high = std::max(high, address + kRowBytes);
  }
  const char* host = resolve(warp, inst, 0, window_of(Space::Shared) + low, high - low, kRowBytes, Use::Read);
  for (size_t i = begin; i < rows.size(); ++i)
    memcpy(rows[i].halves, host + (rows[i].address - low), kRowBytes);
}

// A core matrix, as a fragment register of mma.sync.
void to_fragment(const Product::Row* rows, bool transposed, u32* cells) {
  u16 tile[8][8];
  for (int row = 0; row < 8; ++row) memcpy(tile[row], rows[row].halves, kRowBytes);
  for (int row = 0; row < 8 && transposed; ++row)
    for (int column = 0; column < 8; ++column) tile[row][column] = rows[column].halves[row];
  memcpy(cells, tile, sizeof tile);
}

void issue(Warp& warp, const Inst& inst, Mask lanes) {
  u64 a = uniform<u64>(warp, inst, kDescriptorA), b = uniform<u64>(warp, inst, kDescriptorB);
  keep_in_step(warp, inst, lanes, a, b);
  ProductQueue& queue = warp.products;
  Product& product = queue.in_flight.emplace_back(
      Product{&inst, inst.mode / kN, queue.groups, uniform<bool>(warp, inst, kScaleD)});
  u32 tiles = product.columns / 8;
  read_matrix(warp, inst, b, 0, tiles, inst.mode & kTransposeB);
  if (inst.mode & kSharedA)
    read_matrix(warp, inst, a, 2 * (warp.index % kWarpgroup), 2, inst.mode & kTransposeA);
  if (auto& races = warp.launch->races)
    for (const Product::Row& row : product.rows) races->read_for_product(warp, inst, row.address, kRowBytes);

  u32 signs = !(inst.mode & kNegateA) != !(inst.mode & kNegateB) ? kSigns : 0;
  for (u32 i = 0; i < 4; ++i) {
    u32* cells = warp.cells(inst.op[kFragmentA + i]);
    if (inst.mode & kSharedA)
      to_fragment(&product.rows[16 * (tiles + i % 2) + 8 * (i / 2)], inst.mode & kTransposeA, cells);
    else
      memcpy(cells, warp.cells(inst.op[kRegistersA + i]), sizeof(Plane));
    for (int lane = 0; lane < kLanes; ++lane) cells[lane] ^= signs;
  }
}

// The `target`th 8 columns of the latest product. The operands are those of mma.sync: D, A, B, and D again.
void step(Warp& warp, const Inst& inst, Mask lanes) {
  const Product& product = warp.products.in_flight.back();
  for (u32 k = 0; k < 2; ++k)
    to_fragment(&product.rows[16 * inst.target + 8 * k], product.inst->mode & kTransposeB,
                warp.cells(inst.op[8 + k]));
  for (u32 i = 0; i < 4 && !product.accumulates; ++i) memset(warp.cells(inst.op[i]), 0, sizeof(Plane));
  mma_m16n8k16(warp, inst, lanes);
}

void fence(Warp& warp, const Inst& inst, Mask lanes) {
  keep_in_step(warp, inst, lanes);
  ++warp.products.fences;
}

void commit_group(Warp& warp, const Inst& inst, Mask lanes) {
  keep_in_step(warp, inst, lanes);
  ++warp.products.groups;
}

// The mode is the number of recent groups that may stay in flight.
void wait_group(Warp& warp, const Inst& inst, Mask lanes) {
  keep_in_step(warp, inst, lanes);
  ProductQueue& queue = warp.products;
  size_t due = 0;
  for (const Product& product : queue.in_flight) {
    if (product.group + inst.mode >= queue.groups) break;
    ++due;
    for (const Product::Row& row : product.rows)
      if (memcmp(row.halves, &warp.block->shared[row.address], kRowBytes))
        misuse_wgmma(warp, *product.inst,
                     format("shared address 0x%x changed between a wgmma and its wait", row.address));
  }
  queue.in_flight.erase(queue.in_flight.begin(), queue.in_flight.begin() + due);
  queue.finished += due;
  if (auto& races = warp.launch->races; races && due) races->finish_products(warp);
}

Inst& emit_collective(Decoder& d, Handler run, const std::vector<Operand>& results = {},
                      const std::vector<Operand>& sources = {}) {
  Inst& inst = d.emit(run, results, sources);
  inst.flow = Flow::Collective;
  return inst;
}

// d, a or a-desc, b-desc, scale-d, imm-scale-a, imm-scale-b, imm-trans-a (only with a-desc), imm-trans-b
void decode_product(Decoder& d) {
  std::vector<Arg> sums = d.elements(0);
  u32 columns = 2 * sums.size();
  bool shared_a = d.arg(1).kind != Arg::List;
  d.need_one({format("m64n%uk16", columns)}), d.need_one({"f32"}), d.need_one({"f16"}), d.need_one({"f16"});
  if (columns % 8 || (!shared_a && d.elements(1).size() != 4)) d.refuse();

  std::vector<Operand> fragments, sources;
  for (int i = 0; i < kRegistersA; ++i) fragments.push_back(d.temporary());
  for (int i = 0; i < 4; ++i) sources.push_back(shared_a ? d.literal(0) : d.source(d.arg(1).items[i]));
  sources.insert(sources.end(),
                 {shared_a ? d.source(1, kU64) : d.literal(0), d.source(2, kU64), d.source(3, kPred)});
  Inst& first = emit_collective(d, issue, fragments, sources);
  first.role = Role::Issue;
  first.mode = columns * kN | shared_a * kSharedA | (d.arg(4).value < 0) * kNegateA |
               (d.arg(5).value < 0) * kNegateB | (shared_a && d.arg(6).value) * kTransposeA |
               (d.arg(6 + shared_a).value != 0) * kTransposeB;

  for (u32 tile = 0; tile < columns / 8; ++tile) {
    std::vector<Operand> results, operands = fragments;
    for (u32 i = 0; i < 4; ++i) results.push_back(d.result(sums[4 * tile + i]));
    operands.insert(operands.end(), results.begin(), results.end());
    Inst& inst = d.emit(step, results, operands);
    inst.role = Role::Accumulate;
    inst.target = tile;
  }
}

}  // namespace

void misuse_wgmma(const Warp& warp, const Inst& inst, const std::string& what) {
  warp.fault(inst, 0, CUDA_ERROR_ILLEGAL_INSTRUCTION, "wgmma misuse", what);
}

void check_warpgroups_at_exit(const Block& block) {
  for (const Warpgroup& group : block.warpgroups)
    for (const Warpgroup::Note& note : group.ahead)
      misuse_wgmma(block.warps[note.thread / kLanes], *note.inst,
                   format("only %u of a warpgroup's warps executed a wgmma instruction", note.warps));
  for (const Warp& warp : block.warps)
    for (const Product& product : warp.products.in_flight)
      misuse_wgmma(warp, *product.inst, "the block exited without waiting for a wgmma");
}

bool decode_warpgroup(Decoder& d) {
  if (d.opcode != "wgmma") return false;
  if (d.syntax().target != 90 || !d.syntax().target_only) d.refuse("wgmma needs the target sm_90a");
  d.need_one({"sync"}), d.need_one({"aligned"});
  if (d.take("fence"))
    emit_collective(d, fence);
  else if (d.take("commit_group"))
    emit_collective(d, commit_group);
  else if (d.take("wait_group"))
    emit_collective(d, wait_group).mode = d.arg(0).value;
  else
    d.need_one({"mma_async"}), decode_product(d);
  return true;
}
