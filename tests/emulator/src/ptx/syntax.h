// PTX text as a syntax tree. Nothing here knows what an instruction means.
#pragma once

#include <map>

#include "common.h"

enum class Space : u8 { Generic, Global, Shared, Local, Param, Const, Register };

struct Type {
  enum Kind : u8 { None, Pred, Untyped, Unsigned, Signed, Float, BFloat, TensorFloat };
  Kind kind = None;
  u8 bits = 0;
  bool pair = false;  // two 16-bit values in one register

  static Type named(std::string_view name);  // kind None if `name` is not a type
  bool is_float() const { return kind >= Float; }
  bool operator==(const Type&) const = default;
};

constexpr Type kPred{Type::Pred, 1}, kU32{Type::Unsigned, 32}, kU64{Type::Unsigned, 64};
constexpr Type kF16{Type::Float, 16}, kF32{Type::Float, 32}, kF64{Type::Float, 64};

struct Arg {
  enum Kind : u8 { Name, Integer, Single, Double, Address, List };
  Kind kind = Integer;
  bool negated = false;    // !p
  std::string name;        // of a Name, or an Address's base (empty if absolute)
  s64 value = 0;           // a literal's bits, or the offset from `name`
  std::vector<Arg> items;  // {a, b}, (a, b) or a|b
};

struct Variable {
  std::string name;
  Space space = Space::Register;
  Type type;
  u64 bytes = 0;
  u32 align = 1;
  u32 range = 0;  // %r<range>
  bool external = false;
  std::vector<Arg> initial;
};

struct Statement {
  enum Kind : u8 { Instruction, Label, Targets, Declaration, Open, Close };
  Kind kind = Instruction;
  u32 line = 0;
  std::string name;  // the opcode with its modifiers, or the label
  Arg guard;         // a Name if the instruction is predicated
  std::vector<Arg> args;
  Variable variable;
};

struct Function {
  std::string name;
  bool entry = false;
  u32 max_threads = 1024;
  std::vector<Variable> results, parameters;
  std::vector<Statement> body;
};

// Where each PTX line came from: "ptx.cuh:12", then the places it was inlined into.
using SourceMap = std::map<u32, std::vector<std::string>>;

struct Syntax {
  int version = 0;           // 8 for PTX ISA 8.7
  int target = 0;            // 90 for sm_90
  bool target_only = false;  // sm_90a: for that architecture and no later one
  std::vector<Variable> variables;
  std::map<std::string, Function> functions;
  SourceMap sources;  // from .loc directives, if the text has them
};

Syntax parse_ptx(std::string_view text);
