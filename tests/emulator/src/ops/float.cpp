// Floating-point arithmetic in f16, bf16, f32 and f64.
#include <cfenv>
#include <limits>

#include "ops/formats.h"
#include "ops/lanewise.h"

namespace {

enum Option : u32 { kFlush = 1, kSaturate = 2, kRelu = 4 };
constexpr u32 kRoundingShift = 8;

// How the planes of a type become values to compute with. A scalar 16-bit operation runs as a pair whose
// upper result nobody reads.
template <class T>
struct Native {
  using Value = T;
  static constexpr int kCount = kLanes;
  static constexpr T kLeastNormal = std::numeric_limits<T>::min();
  static void load(const u32* cells, T* out) {
    for (int i = 0; i < kLanes; ++i) out[i] = get<T>(cells, i);
  }
  static void store(const T* values, u32* cells) {
    for (int i = 0; i < kLanes; ++i) put(cells, i, values[i]);
  }
};

template <bool kIsBrain>
struct Pairs {
  using Value = float;
  static constexpr int kCount = 2 * kLanes;
  static constexpr float kLeastNormal = kIsBrain ? 0x1p-126f : 0x1p-14f;
  static void load(const u32* cells, float* out) { (kIsBrain ? unpack_brains : unpack_halves)(cells, out); }
  static void store(const float* values, u32* cells) {
    (kIsBrain ? pack_brains : pack_halves)(values, cells);
  }
};

template <class L>
[[gnu::noinline]] void apply_options(typename L::Value* values, u32 options) {
  using T = typename L::Value;
  for (int i = 0; i < L::kCount; ++i) {
    T& x = values[i];
    if ((options & kFlush) && std::abs(x) < L::kLeastNormal) x = std::copysign(T(0), x);
    if (options & kSaturate) x = x > 0 ? std::min(x, T(1)) : 0;
    if ((options & kRelu) && x < 0) x = 0;
  }
}

template <class L, class F, size_t... I>
void arithmetic(Warp& warp, const Inst& inst, Mask lanes) {
  using T = typename L::Value;
  alignas(64) T in[sizeof...(I)][L::kCount], out[L::kCount];
  (L::load(warp.cells(inst.op[I + 1]), in[I]), ...);
  if (inst.mode & kFlush) (apply_options<L>(in[I], kFlush), ...);
  for (int i = 0; i < L::kCount; ++i) out[i] = F{}(in[I][i]...);
  if (inst.mode) apply_options<L>(out, inst.mode);
  alignas(64) u32 bits[2 * kLanes];
  L::store(out, bits);
  u32* cells = warp.cells(inst.op[0]);
  commit(cells, bits, lanes);
  if constexpr (sizeof(T) == 8) commit(cells + kLanes, bits + kLanes, lanes);
}

template <size_t... I, class F>
Handler for_float(Type type, F) {
  if (type.kind == Type::BFloat) return arithmetic<Pairs<true>, F, I...>;
  if (type.bits == 16) return arithmetic<Pairs<false>, F, I...>;
  return type.bits == 32 ? arithmetic<Native<float>, F, I...> : arithmetic<Native<double>, F, I...>;
}

// The product of 16-bit floats is exact in f32. The sum is rounded to odd, so that rounding again is
// harmless.
float narrow_fma(float a, float b, float c) {
  float product = a * b, sum = product + c, part = sum - product;
  float error = (product - (sum - part)) + (c - part);
  u32 bits = std::bit_cast<u32>(sum), inexact = std::abs(error) > 0;
  u32 overshot = inexact & (bits ^ std::bit_cast<u32>(error)) >> 31;
  return std::bit_cast<float>((bits - overshot) | inexact);
}

// An .approx result: `exact` with an error of up to `relative` plus `absolute`, the same for the same input.
// A result that the format holds exactly stays exact, as ex2(0) and rcp(2) do on the hardware.
template <class T>
T perturb(double exact, double relative, double absolute = 0) {
  if (T(exact) == exact || !std::isfinite(exact)) return exact;
  double noise = s32(mix(std::bit_cast<u64>(exact))) * 0x1p-31;
  return exact * (1 + noise * relative) + noise * absolute;
}

// Each bound is the ISA's, less the half ulp that the final rounding adds.
Handler approximate(std::string_view op, Type type) {
  if (op == "div")
    return for_float<0, 1>(type, []<class T>(T a, T b) { return perturb<T>(double(a) / b, 0x1.8p-24); });
  if (op == "rcp") return for_float<0>(type, []<class T>(T a) { return perturb<T>(1.0 / a, 0x1p-25); });
  if (op == "sqrt")
    return for_float<0>(type, []<class T>(T a) { return perturb<T>(sqrt(double(a)), 0x1p-24); });
  if (op == "rsqrt")
    return for_float<0>(type, []<class T>(T a) { return perturb<T>(1 / sqrt(double(a)), 0x1p-24); });
  if (op == "ex2")
    return for_float<0>(type, []<class T>(T a) { return perturb<T>(exp2(double(a)), 0x1.8p-24); });
  if (op == "lg2")
    return for_float<0>(type, []<class T>(T a) {
      return a > 0.5 && a < 2 ? perturb<T>(log2(double(a)), 0, 0x1p-23)
                              : perturb<T>(log2(double(a)), 0x1p-23);
    });
  if (op == "sin")
    return for_float<0>(type, []<class T>(T a) { return perturb<T>(sin(double(a)), 0, 0x1p-21); });
  if (op == "cos")
    return for_float<0>(type, []<class T>(T a) { return perturb<T>(cos(double(a)), 0, 0x1p-21); });
  if (op == "tanh")
    return for_float<0>(
        type, []<class T>(T a) { return std::clamp<T>(perturb<T>(tanh(double(a)), 0x1p-12), -1, 1); });
  return nullptr;
}

template <class T>
T minimum(T a, T b) {  // ignores a NaN, and puts -0 below +0
  return (b != b) | (a < b) | ((a == b) & (std::copysign(T(1), a) < 0)) ? a : b;
}

Handler exact(Decoder& d, Type type) {
  std::string_view op = d.opcode;
  if (op == "add") return for_float<0, 1>(type, [](auto a, auto b) { return a + b; });
  if (op == "sub") return for_float<0, 1>(type, [](auto a, auto b) { return a - b; });
  if (op == "mul") return for_float<0, 1>(type, [](auto a, auto b) { return a * b; });
  if (op == "div") return for_float<0, 1>(type, [](auto a, auto b) { return a / b; });
  if (op == "rcp") return for_float<0>(type, [](auto a) { return 1 / a; });
  if (op == "sqrt") return for_float<0>(type, [](auto a) { return std::sqrt(a); });
  if (op == "neg") return for_float<0>(type, [](auto a) { return -a; });
  if (op == "abs") return for_float<0>(type, [](auto a) { return std::abs(a); });
  if (op == "copysign") return for_float<0, 1>(type, [](auto a, auto b) { return std::copysign(b, a); });
  if (op == "fma" || op == "mad") {
    if (type.bits == 16)
      return for_float<0, 1, 2>(type, [](auto a, auto b, auto c) { return narrow_fma(a, b, c); });
    return for_float<0, 1, 2>(type, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  }
  if ((op != "min" && op != "max") || d.arg_count() != 3) return nullptr;
  if (d.take("NaN")) {
    if (op == "min")
      return for_float<0, 1>(type, [](auto a, auto b) { return a != a || b != b ? NAN : minimum(a, b); });
    return for_float<0, 1>(type, [](auto a, auto b) { return a != a || b != b ? NAN : -minimum(-a, -b); });
  }
  if (op == "min") return for_float<0, 1>(type, [](auto a, auto b) { return minimum(a, b); });
  return for_float<0, 1>(type, [](auto a, auto b) { return -minimum(-a, -b); });
}

void run_rounded(Warp& warp, const Inst& inst, Mask lanes) {
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  fesetround(kModes[inst.mode >> kRoundingShift]);
  inst.inner(warp, inst, lanes);
  fesetround(FE_TONEAREST);
}

}  // namespace

void apply_rounding(Inst& inst, Rounding rounding) {
  if (rounding == kNearest) return;
  inst.inner = std::exchange(inst.run, run_rounded);
  inst.mode |= rounding << kRoundingShift;
}

bool decode_float(Decoder& d) {
  if (!d.last_type().is_float()) return false;
  Type type = d.take_type();
  Handler run = d.take_one({"approx", "full"}) >= 0 ? approximate(d.opcode, type) : exact(d, type);
  Inst& inst = d.emit_simple(run, type);
  inst.mode = d.take("ftz") * kFlush | d.take("sat") * kSaturate | d.take("relu") * kRelu;
  if (!d.take("rn") && type.bits > 16) apply_rounding(inst, Rounding(1 + d.take_one({"rz", "rm", "rp"})));
  return true;
}
