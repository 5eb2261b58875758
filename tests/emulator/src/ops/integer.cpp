// Integer arithmetic.
#include "ops/lanewise.h"

namespace {

template <class T>
using Wider =
    std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, s64, u64>,
                                          std::conditional_t<std::is_signed_v<T>, s32, u32>>>;

Handler multiply_add(Decoder& d, Type type) {
  Handler run = nullptr;
  switch (d.need_one({"lo", "hi", "wide"})) {
    case 0:
      run = for_width(type, []<class T>(T) { return lanewise([](T a, T b, T c) { return a * b + c; }); });
      break;
    case 1:
      run = for_integer(type, []<class T>(T) {
        return lanewise([](T a, T b, T c) { return T(T(Wider<T>(a) * b >> 8 * sizeof(T)) + c); });
      });
      break;
    case 2:
      run = for_integer(type, []<class T>(T) -> Handler {
        if constexpr (sizeof(T) == 8)
          return nullptr;
        else
          return lanewise([](T a, T b, Wider<T> c) { return Wider<T>(a) * b + c; });
      });
  }
  if (!run) d.refuse();
  return run;
}

void decode_multiply24(Decoder& d, Type type) {
  Handler run = type.kind == Type::Signed ? lanewise([](s32 a, s32 b, s32 c, u32 shift) {
    return s32(s64(a << 8 >> 8) * (b << 8 >> 8) >> shift) + c;
  })
                                          : lanewise([](u32 a, u32 b, u32 c, u32 shift) {
                                              return u32(u64(a & 0xffffff) * (b & 0xffffff) >> shift) + c;
                                            });
  Operand addend = d.opcode == "mad24" ? d.source(3) : d.literal(0);
  d.emit(run, {d.result(0)}, {d.source(1), d.source(2), addend, d.literal(16 * d.need_one({"lo", "hi"}))});
}

// dp4a and dp2a. `form` holds the width of a's elements, which operands are signed, and b's first byte.
void decode_dot(Decoder& d, Type a_type) {
  u32 width = d.opcode == "dp4a" ? 8 : 16, skip = width == 16 ? 2 * d.need_one({"lo", "hi"}) : 0;
  u32 form = width | (a_type.kind == Type::Signed) | (d.take_type().kind == Type::Signed) << 1 | skip << 8;
  Handler run = lanewise([](u32 a, u32 b, u32 sum, u32 form) {
    auto field = [](u32 word, u32 index, u32 bits, bool is_signed) {
      u32 top = word << (32 - bits * (index + 1));
      return is_signed ? u32(s32(top) >> (32 - bits)) : top >> (32 - bits);
    };
    for (u32 i = 0, bits = form & 24; i < 32 / bits; ++i)
      sum += field(a, i, bits, form & 1) * field(b, i + (form >> 8), 8, form & 2);
    return sum;
  });
  d.emit(run, {d.result(0)}, {d.source(1), d.source(2), d.source(3), d.literal(form)});
}

// Extended precision: add, sub and mad that write the carry flag (.cc), read it (addc, subc, madc), or both.
void decode_with_carry(Decoder& d, Type type) {
  Operand a = d.source(1), b = d.source(2), carry_in = d.opcode.size() == 4 ? d.carry() : d.literal(0);
  if (d.opcode.starts_with("mad")) {
    Operand product = d.temporary();
    d.emit(multiply_add(d, type), {product}, {a, b, d.literal(0)});
    a = product, b = d.source(3);
  }
  Handler run = for_width(type, []<class T>(T) -> Handler {
    return [](Warp& warp, const Inst& inst, Mask lanes) {
      for (int lane : Bits{lanes}) {
        Wider<T> x = get<T>(warp.cells(inst.op[2]), lane), y = get<T>(warp.cells(inst.op[3]), lane);
        y += get<bool>(warp.cells(inst.op[4]), lane);
        Wider<T> total = inst.mode ? x - y : x + y;
        put<T>(warp.cells(inst.op[0]), lane, total);
        put<u32>(warp.cells(inst.op[1]), lane, total >> 8 * sizeof(T) & 1);
      }
    };
  });
  d.emit(run, {d.result(0), d.take("cc") ? d.carry() : d.temporary()}, {a, b, carry_in}).mode =
      d.opcode.starts_with("sub");
}

s32 saturate(s64 value) { return std::clamp<s64>(value, INT32_MIN, INT32_MAX); }

Handler simple(Decoder& d, Type type) {
  std::string_view op = d.opcode;
  if (op == "add" && d.take("sat")) return lanewise([](s32 a, s32 b) { return saturate(s64(a) + b); });
  if (op == "sub" && d.take("sat")) return lanewise([](s32 a, s32 b) { return saturate(s64(a) - b); });
  if (op == "add")
    return for_planes(type, []<class T>(T) { return lanewise([](T a, T b) { return a + b; }); });
  if (op == "sub")
    return for_planes(type, []<class T>(T) { return lanewise([](T a, T b) { return a - b; }); });
  if (op == "neg") return for_width(type, []<class T>(T) { return lanewise([](T a) { return -a; }); });
  return for_integer(type, [&]<class T>(T) {
    if (op == "abs") return lanewise([](T a) { return T(a < 0 ? -a : a); });
    if (op == "min") return lanewise([](T a, T b) { return a < b ? a : b; });
    if (op == "max") return lanewise([](T a, T b) { return a > b ? a : b; });
    if (op == "sad") return lanewise([](T a, T b, T c) { return T(c + (a < b ? b - a : a - b)); });
    // Division by zero is unspecified and does not trap.
    constexpr bool kSigned = std::is_signed_v<T>;
    if (op == "div")
      return lanewise([](T a, T b) { return T(!b ? -1 : kSigned && b == T(-1) ? -a : a / b); });
    return lanewise([](T a, T b) { return T(!b ? -1 : kSigned && b == T(-1) ? 0 : a % b); });
  });
}

}  // namespace

bool decode_integer(Decoder& d) {
  std::string_view op = d.opcode;
  if (op == "addc" || op == "subc" || op == "madc" || d.has("cc")) {
    decode_with_carry(d, d.take_type());
  } else if (op == "mul" || op == "mad") {
    d.emit(multiply_add(d, d.take_type()), {d.result(0)},
           {d.source(1), d.source(2), op == "mad" ? d.source(3) : d.literal(0)});
  } else if (op == "mul24" || op == "mad24") {
    decode_multiply24(d, d.take_type());
  } else if (op == "dp4a" || op == "dp2a") {
    decode_dot(d, d.take_type());
  } else if (op == "add" || op == "sub" || op == "neg" || op == "abs" || op == "min" || op == "max" ||
             op == "sad" || op == "div" || op == "rem") {
    Type type = d.take_type();
    d.emit_simple(simple(d, type), type);
  } else {
    return false;
  }
  return true;
}
