// cvt: between integers, between floats, and from one to the other.
#include <limits>

#include "ops/formats.h"
#include "ops/lanewise.h"

namespace {

template <class F>
Handler for_any_integer(Type type, F make) {
  if (type.bits == 8) return type.kind == Type::Signed ? make(s8{}) : make(u8{});
  return for_integer(type, make);
}

Operand step(Decoder& d, Handler run, const std::vector<Operand>& sources) {
  if (!run) d.refuse();
  Operand out = d.temporary();
  d.emit(run, {out}, sources);
  return out;
}

void half_to_single(Warp& warp, const Inst& inst, Mask lanes) {
  float values[2 * kLanes];
  unpack_halves(warp.cells(inst.op[1]), values);
  produce(warp, inst, 0, lanes, [&](int lane) { return values[2 * lane]; });
}

// Operand 1 becomes the upper half and operand 2 the lower.
template <auto kPack>
void singles_to_pair(Warp& warp, const Inst& inst, Mask lanes) {
  float values[2 * kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    values[2 * lane] = get<float>(warp.cells(inst.op[2]), lane);
    values[2 * lane + 1] = get<float>(warp.cells(inst.op[1]), lane);
  }
  u32 bits[kLanes];
  kPack(values, bits);
  commit(warp.cells(inst.op[0]), bits, lanes);
}

enum Option : u32 { kFlush = 8, kSaturate = 16, kRelu = 32, kFinite = 64 };  // above a Rounding

template <const Format& kFormat>
u32 narrow(double x, u32 options) {
  if (options & kSaturate) x = x > 0 ? std::min(x, 1.0) : 0;
  if ((options & kRelu) && x < 0) x = 0;
  u32 bits = kFormat.encode(x, Rounding(options & 7)), magnitude = bits & (kFormat.sign() - 1);
  if ((options & kFinite) && magnitude == kFormat.infinity()) return bits - 1;
  return (options & kFlush) && magnitude >> kFormat.fraction_bits == 0 ? bits - magnitude : bits;
}

Handler from_double(Type to) {
  if (to.kind == Type::BFloat) return lanewise([](double x, u32 o) { return narrow<kBrain>(x, o); });
  if (to.kind == Type::TensorFloat)
    return lanewise([](double x, u32 o) { return narrow<kTensor>(x, o) << 13; });
  if (to.bits == 16) return lanewise([](double x, u32 o) { return narrow<kHalf>(x, o); });
  if (to.bits == 32) return lanewise([](double x, u32 o) { return narrow<kSingle>(x, o); });
  return lanewise([](double x, u32 o) { return o & kSaturate ? (x > 0 ? std::min(x, 1.0) : 0) : x; });
}

void integer_to_integer(Decoder& d, Type to, Type from) {
  Operand value = d.source(1);
  if (!d.take("sat")) {  // the narrower type decides the value; extending it further changes nothing
    if (to.bits <= from.bits) {
      d.emit(for_any_integer(to, []<class T>(T) { return lanewise([](T a) { return a; }); }), {d.result(0)},
             {value});
    } else if (to.bits >= 32) {
      d.emit(for_any_integer(from,
                             [&]<class T>(T) {
                               return to.bits == 64 ? lanewise([](T a) { return u64(a); })
                                                    : lanewise([](T a) { return u32(a); });
                             }),
             {d.result(0)}, {value});
    } else {
      value =
          step(d, for_any_integer(from, []<class T>(T) { return lanewise([](T a) { return a; }); }), {value});
      d.emit(for_any_integer(to, []<class T>(T) { return lanewise([](T a) { return a; }); }), {d.result(0)},
             {value});
    }
    return;
  }
  value = step(d, for_any_integer(from, []<class T>(T) { return lanewise([](T a) { return u64(a); }); }),
               {value});
  Handler clamp = for_any_integer(to, []<class T>(T) {
    return lanewise([](u64 a, bool is_signed) {
      using Limits = std::numeric_limits<T>;
      return T(std::clamp<__int128>(is_signed ? __int128(s64(a)) : a, Limits::min(), Limits::max()));
    });
  });
  d.emit(clamp, {d.result(0)}, {value, d.literal(from.kind == Type::Signed)});
}

template <class Float>
Handler integer_to(Type from) {
  return for_any_integer(from, []<class T>(T) { return lanewise([](T a) { return Float(a); }); });
}

Handler double_to_integer(Type to) {
  return for_any_integer(to, []<class T>(T) {
    return lanewise([](double x) {
      using Limits = std::numeric_limits<T>;
      return x != x                       ? T(0)
             : x <= Limits::min()         ? Limits::min()
             : x >= double(Limits::max()) ? Limits::max()
                                          : T(x);
    });
  });
}

// The common conversions, each as one step. False if this is not one of them.
bool emit_direct(Decoder& d, Type to, Type from, Rounding rounding) {
  if (!from.is_float() && (to == kF32 || to == kF64)) {
    apply_rounding(d.emit_simple(to == kF32 ? integer_to<float>(from) : integer_to<double>(from), from),
                   rounding);
  } else if (from == kF16 && to == kF32) {
    d.emit_simple(half_to_single, from);
  } else if (from == kF32 && to.is_float() && to.bits == 16 && rounding == kNearest) {
    d.emit(to.kind == Type::BFloat ? singles_to_pair<pack_brains> : singles_to_pair<pack_halves>,
           {d.result(0)}, {to.pair ? d.source(1, from) : d.literal(0), d.source(1 + to.pair, from)});
  } else {
    return false;
  }
  return true;
}

}  // namespace

Operand widen_to_double(Decoder& d, Operand value, Type type, bool flush) {
  if (type.pair || type.kind == Type::TensorFloat) d.refuse();
  if (type == kF64) return value;
  if (type == kF16) value = step(d, half_to_single, {value});
  if (type.kind == Type::BFloat) value = step(d, lanewise([](u32 a) { return a << 16; }), {value});
  if (flush && type == kF32)
    value = step(d, lanewise([](u32 a) { return a & 0x7f800000 ? a : a & 0x80000000; }), {value});
  return step(d, lanewise([](float a) { return double(a); }), {value});
}

bool decode_convert(Decoder& d) {
  if (d.opcode != "cvt") return false;
  Type to = d.take_type(), from = d.take_type();
  if (!to.is_float() && !from.is_float()) {
    integer_to_integer(d, to, from);
    d.extend(d.arg(0), to);
    return true;
  }
  auto rounding = Rounding(std::max(d.take_one({"rn", "rz", "rm", "rp", "rna"}), 0));
  int integral = d.take_one({"rni", "rzi", "rmi", "rpi"});
  bool flush = d.take("ftz");
  u32 options = (flush && to == kF32) * kFlush | d.take("sat") * kSaturate | d.take("relu") * kRelu |
                d.take("satfinite") * kFinite;
  if (!options && !flush && integral < 0 && emit_direct(d, to, from, rounding)) return true;

  // All others go through f64.
  auto exact = [&](size_t index) {
    Operand value = d.source(index, from);
    value =
        from.is_float() ? widen_to_double(d, value, from, flush) : step(d, integer_to<double>(from), {value});
    if (integral < 0) return value;
    return step(d, lanewise([](double x, u32 mode) { return round_to_integer(x, Rounding(mode)); }),
                {value, d.literal(integral)});
  };
  Operand mode = d.literal(options | rounding);
  if (!to.is_float()) {
    d.emit(double_to_integer(to), {d.result(0)}, {exact(1)});
    d.extend(d.arg(0), to);
  } else if (to.pair) {
    Operand high = step(d, from_double(to), {exact(1), mode}),
            low = step(d, from_double(to), {exact(2), mode});
    d.emit(lanewise([](u32 a, u32 b) { return a << 16 | b; }), {d.result(0)}, {high, low});
  } else {
    d.emit(from_double(to), {d.result(0)}, {exact(1), mode});
  }
  return true;
}
