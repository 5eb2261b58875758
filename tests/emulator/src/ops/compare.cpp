// Comparisons and selections.
#include "ops/formats.h"
#include "ops/lanewise.h"

namespace {

// A comparison is the set of outcomes that it accepts.
enum Outcome : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

u32 take_comparison(Decoder& d) {
  constexpr u32 kUnsigned[] = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  if (int i = d.take_one({"lo", "ls", "hi", "hs"}); i >= 0) return kUnsigned[i];
  return 1 + d.need_one({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu",
                         "geu"});
}

template <class T>
void compare(Warp& warp, const Inst& inst, Mask lanes) {
  const u32 *left = warp.cells(inst.op[1]), *right = warp.cells(inst.op[2]), accepted = inst.mode;
  produce(warp, inst, 0, lanes, [&](int lane) {
    T a = get<T>(left, lane), b = get<T>(right, lane);
    u32 outcome =
        (a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater | ((a != a) | (b != b)) * kUnordered;
    return u32((outcome & accepted) != 0);
  });
}

void emit_comparison(Decoder& d, Operand out, Operand a, Operand b, Type type, u32 accepted, bool flush) {
  if (type.is_float() && (type.bits == 16 || flush)) {
    a = widen_to_double(d, a, type, flush), b = widen_to_double(d, b, type, flush);
    type = kF64;
  }
  Handler run = type == kF32   ? compare<float>
                : type == kF64 ? compare<double>
                               : for_integer(type, []<class T>(T) -> Handler { return compare<T>; });
  if (!run) d.refuse();
  d.emit(run, {out}, {a, b}).mode = accepted;
}

Handler select(Type type) {
  return for_width(type, []<class T>(T) { return lanewise([](T a, T b, u32 p) { return p & 1 ? a : b; }); });
}

// Writes a comparison's one or two predicates: the second is the complement, or that of the upper halves.
void emit_predicates(Decoder& d, const std::vector<Operand>& out, Type type) {
  u32 accepted = take_comparison(d);
  bool flush = d.take("ftz"), pair = std::exchange(type.pair, false);
  int combine = d.take_one({"and", "or", "xor"});
  Operand a = d.source(1, type), b = d.source(2, type);
  if (combine < 0 && out.size() == 1) return emit_comparison(d, out[0], a, b, type, accepted, flush);

  Operand raw[] = {d.temporary(), d.temporary()}, other = d.temporary();
  d.emit(lanewise([](u32 p) { return p; }), {other}, {combine < 0 ? d.literal(1) : d.source(3, kPred)});
  emit_comparison(d, raw[0], a, b, type, accepted, flush);
  if (pair)
    for (Operand* half : {&a, &b}) {
      Operand whole = std::exchange(*half, d.temporary());
      d.emit(lanewise([](u32 x) { return x >> 16; }), {*half}, {whole});
    }
  if (out.size() == 2) emit_comparison(d, raw[1], a, b, type, pair ? accepted : ~accepted, flush);
  Handler run = combine == 1   ? lanewise([](u32 p, u32 q) { return p | q; })
                : combine == 2 ? lanewise([](u32 p, u32 q) { return p ^ q; })
                               : lanewise([](u32 p, u32 q) { return p & q; });
  for (size_t i = 0; i < out.size(); ++i) d.emit(run, {out[i]}, {raw[i], other});
}

void decode_set(Decoder& d) {
  Type to = d.take_type(), from = d.take_type();
  u32 truth = !to.is_float() ? ~0u : to.kind == Type::BFloat ? 0x3f80 : to.bits == 16 ? 0x3c00 : 0x3f800000;
  std::vector<Operand> p{d.temporary()};
  if (from.pair) p.push_back(d.temporary());
  emit_predicates(d, p, from);
  if (!from.pair) return void(d.emit(select(kU32), {d.result(0)}, {d.literal(truth), d.literal(0), p[0]}));
  d.emit(lanewise([](u32 low, u32 high, u32 value) { return (low & 1) * value | (high & 1) * value << 16; }),
         {d.result(0)}, {p[0], p[1], d.literal(truth & 0xffff)});
}

void decode_testp(Decoder& d) {
  // The accepted classes, as bits: zero, subnormal, normal, infinite, NaN. The ISA counts zero as normal.
  constexpr u32 kClasses[] = {0b00111, 0b01000, 0b01111, 0b10000, 0b00101, 0b00010};
  u32 accepted = kClasses[d.need_one({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  auto test = []<class T>(T) {
    return lanewise([](T x, u32 classes) {
      return classes >> (x != x ? 4 : std::isinf(x) ? 3 : std::isnormal(x) ? 2 : x != 0) & 1;
    });
  };
  Type type = d.take_type();
  d.emit(type == kF32 ? test(0.f) : test(0.0), {d.result(0)}, {d.source(1, type), d.literal(accepted)});
}

}  // namespace

bool decode_compare(Decoder& d) {
  if (d.opcode == "setp") {
    std::vector<Operand> out;
    for (const Arg& p : d.elements(0)) out.push_back(d.result(p));
    emit_predicates(d, out, d.take_type());
  } else if (d.opcode == "selp") {
    Type type = d.take_type();
    d.emit_simple(select(type), type);
  } else if (d.opcode == "slct") {
    Type type = d.take_type(), by = d.take_type();
    Operand p = d.temporary();
    emit_comparison(d, p, d.source(3, by), d.literal(0), by, kGreater | kEqual, d.take("ftz"));
    d.emit(select(type), {d.result(0)}, {d.source(1, type), d.source(2, type), p});
  } else if (d.opcode == "set") {
    decode_set(d);
  } else if (d.opcode == "testp") {
    decode_testp(d);
  } else {
    return false;
  }
  return true;
}
