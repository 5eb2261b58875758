// Logic, shifts and bit fields.
#include "ops/lanewise.h"

namespace {

// The truth table is a literal, so each of its eight rows is a whole-word operation.
void lop3(Warp& warp, const Inst& inst, Mask lanes) {
  const u32 *a = warp.cells(inst.op[1]), *b = warp.cells(inst.op[2]), *c = warp.cells(inst.op[3]);
  u32 row[8];
  for (int i = 0; i < 8; ++i) row[i] = -(warp.cells(inst.op[4])[0] >> i & 1);
  auto pick = [](u32 by, u32 one, u32 zero) { return zero ^ (by & (one ^ zero)); };
  produce(warp, inst, 0, lanes, [&](int l) {
    return pick(a[l], pick(b[l], pick(c[l], row[7], row[6]), pick(c[l], row[5], row[4])),
                pick(b[l], pick(c[l], row[3], row[2]), pick(c[l], row[1], row[0])));
  });
}

u32 permute(u32 a, u32 b, u32 selectors) {
  u32 out = 0;
#pragma GCC unroll 4
  for (u32 i = 0; i < 4; ++i) {
    u32 selector = selectors >> 4 * i, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
    out |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return out;
}

template <class T>
T extract_field(T a, u32 position, u32 length) {
  constexpr u32 kBits = 8 * sizeof(T);
  position &= 255, length &= 255;
  if (!length) return 0;
  if (position >= kBits) return std::is_signed_v<T> ? a >> (kBits - 1) : 0;
  length = std::min(length, kBits - position);
  return T(a << (kBits - position - length)) >> (kBits - length);
}

template <class T>
T insert_field(T field, T base, u32 position, u32 length) {
  constexpr u32 kBits = 8 * sizeof(T);
  position &= 255, length &= 255;
  if (position >= kBits) return base;
  T mask = (length >= kBits ? ~T(0) : (T(1) << length) - 1) << position;
  return (base & ~mask) | (field << position & mask);
}

template <class T>
T reverse(T a) {
  T out = 0;
  for (u32 i = 0; i < 8 * sizeof(T); ++i) out = out << 1 | (a >> i & 1);
  return out;
}

template <class T>
u32 highest_bit(T a) {  // that differs from the sign; all ones if there is none
  return std::bit_width(std::make_unsigned_t<T>(a < 0 ? ~a : a)) - 1;
}

u32 nth_set_bit(u32 mask, u32 base, s32 offset) {
  if (offset == 0) return base < 32 && (mask >> base & 1) ? base : ~0u;
  for (s32 step = offset > 0 ? 1 : -1; base < 32; base += step)
    if ((mask >> base & 1) && (offset -= step) == 0) return base;
  return ~0u;
}

Handler funnel_shift(Decoder& d) {
  bool left = d.need_one({"r", "l"}), clamp = d.need_one({"wrap", "clamp"});
  if (left && clamp)
    return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << std::min(n, 32u) >> 32); });
  if (left) return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) << (n & 31) >> 32); });
  if (clamp) return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) >> std::min(n, 32u)); });
  return lanewise([](u32 a, u32 b, u32 n) { return u32((u64(b) << 32 | a) >> (n & 31)); });
}

// bmsk and szext, whose bit counts either wrap at 32 or are clamped to it.
void decode_counted(Decoder& d) {
  Operand limit = d.literal(d.need_one({"wrap", "clamp"}) ? ~0u : 31);
  Type type = d.take_type();
  Handler run = lanewise([](u32 at, u32 n, u32 keep) {
    return insert_field(~0u, 0u, std::min(at & keep, 32u), std::min(n & keep, 32u));
  });
  if (d.opcode == "szext")
    run = for_integer(type, []<class T>(T) {
      return lanewise([](T a, u32 n, u32 keep) { return extract_field(a, 0, std::min(n & keep, 32u)); });
    });
  d.emit(run, {d.result(0)}, {d.source(1), d.source(2), limit});
}

Handler of_width(std::string_view op, Type type) {
  return for_width(type, [&]<class T>(T) -> Handler {
    if (op == "and") return lanewise([](T a, T b) { return a & b; });
    if (op == "or") return lanewise([](T a, T b) { return a | b; });
    if (op == "xor") return lanewise([](T a, T b) { return a ^ b; });
    if (op == "not") return lanewise([](T a) { return ~a; });
    if (op == "shl")
      return lanewise([](T a, u32 n) { return T(a << n % (8 * u32(sizeof a)) & -T(n < 8 * sizeof a)); });
    if (op == "popc") return lanewise([](T a) { return std::popcount(a); });
    if (op == "clz") return lanewise([](T a) { return std::countl_zero(a); });
    if (op == "brev") return lanewise([](T a) { return reverse(a); });
    if (op == "bfi") return lanewise([](T a, T b, u32 at, u32 n) { return insert_field(a, b, at, n); });
    return nullptr;
  });
}

Handler of_integer(Decoder& d, Type type) {
  return for_integer(type, [&]<class T>(T) -> Handler {
    constexpr u32 kTop = 8 * sizeof(T) - 1;
    if (d.opcode == "shr")
      return lanewise(
          [](T a, u32 n) { return T(a >> (n < kTop ? n : kTop) & -T(std::is_signed_v<T> || n <= kTop)); });
    if (d.opcode == "cnot") return lanewise([](T a) { return T(!a); });
    if (d.opcode == "bfe") return lanewise([](T a, u32 at, u32 n) { return extract_field(a, at, n); });
    if (d.opcode == "bfind" && d.take("shiftamt"))
      return lanewise([](T a) { return highest_bit(a) == ~0u ? ~0u : kTop - highest_bit(a); });
    if (d.opcode == "bfind") return lanewise([](T a) { return highest_bit(a); });
    return nullptr;
  });
}

}  // namespace

bool decode_bits(Decoder& d) {
  if (d.opcode == "bmsk" || d.opcode == "szext") return decode_counted(d), true;
  Type type = d.last_type();
  Handler run = nullptr;
  if (d.opcode == "lop3" && d.arg_count() == 5) run = lop3;
  if (d.opcode == "prmt") run = lanewise([](u32 a, u32 b, u32 c) { return permute(a, b, c); });
  if (d.opcode == "fns") run = lanewise([](u32 a, u32 b, s32 c) { return nth_set_bit(a, b, c); });
  if (d.opcode == "shf") run = funnel_shift(d);
  if (!run) run = of_width(d.opcode, type);
  if (!run) run = of_integer(d, type);
  if (run) d.emit_simple(run, d.take_type());
  return run;
}
