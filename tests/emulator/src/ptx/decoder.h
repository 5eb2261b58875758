// Turns statements into instructions. The files in ops/ each decode a family of opcodes through this class.
#pragma once

#include <unordered_map>

#include "ptx/program.h"

class Decoder {
 public:
  Decoder(Module& module, const Function& entry, u32 dynamic_shared_start);
  Kernel finish();
  const Syntax& syntax() const { return module_.syntax; }

  // The statement at hand. Every modifier must be taken, or the statement is refused.
  std::string_view opcode;
  size_t arg_count() const { return statement_->args.size(); }
  const Arg& arg(size_t index) const;
  std::vector<Arg> elements(size_t index) const;  // of a vector, or the one scalar
  std::vector<Arg> halves(size_t index) const;    // of a 128-bit operand
  bool has(std::string_view modifier) const;
  bool take(std::string_view modifier);
  int take_one(std::initializer_list<std::string_view> modifiers);  // its index, or -1
  int need_one(std::initializer_list<std::string_view> modifiers);
  Type take_type();
  Type last_type() const;
  Space take_space();
  [[noreturn]] void refuse(const std::string& why = "this form is not implemented") const;

  Operand source(const Arg& arg, Type type = kU32);
  Operand source(size_t index, Type type = kU32) { return source(arg(index), type); }
  Operand result(const Arg& arg);
  Operand result(size_t index) { return result(arg(index)); }
  Operand literal(u64 value);
  Operand temporary();
  Operand carry() const { return carry_; }  // the condition code
  bool is_wide(const Arg& arg);             // a 64-bit register
  bool is_predicate(const Arg& arg) { return arg.kind == Arg::Name && lookup(arg.name).predicate; }

  // A memory operand, ready to pass to `emit` as its `base`.
  struct Pointer {
    Operand base;
    Space space;
    bool narrow;
    s64 offset;
    Inst::Address at(u8 operand) const { return {operand, narrow, offset}; }
  };
  Pointer pointer(size_t index, Space space);

  Inst& emit(Handler run, const std::vector<Operand>& results, const std::vector<Operand>& sources);
  // Emits `run` with the first argument as its result and all others as sources of one type.
  Inst& emit_simple(Handler run, Type type);
  // Fills the high half of a 64-bit register that a narrower `type` was just written to.
  void extend(const Arg& result, Type type);

  void emit_branch(const std::string& label);
  void emit_switch(Operand index, const std::string& table);
  void emit_return();
  bool emit_call(const std::string& name, const std::vector<Arg>& results, const std::vector<Arg>& arguments);
  u64 address_of(const std::string& name) { return lookup(name).value; }

 private:
  struct Symbol {
    Space space;  // Generic for a label
    u64 value;    // an address, or the number of a virtual register, a label or a table
    bool predicate = false;
  };
  struct Frame {
    std::vector<std::unordered_map<std::string, Symbol>> scopes{1};
    u32 end_label = 0;
  };

  void decode_body(const Function& function);
  void decode_instruction(const Statement& statement);
  void declare_labels(const std::vector<Statement>& body, size_t open);
  void declare(const Variable& variable, std::unordered_map<std::string, Symbol>& scope);
  Symbol lookup(const std::string& name);
  Operand new_register(u8 planes);
  u32 new_label();

  Module& module_;
  Kernel kernel_;
  std::vector<Frame> frames_;  // calls are inlined, one frame each
  std::unordered_map<std::string, Symbol> module_shared_;
  std::vector<u8> widths_;
  Operand carry_ = new_register(1);
  std::vector<u32> labels_;
  std::unordered_map<u64, u32> literals_;
  const Statement* statement_ = nullptr;
  std::vector<std::string_view> modifiers_;
};

// Each returns false if the opcode is not of its family.
bool decode_control(Decoder& d);
bool decode_warp(Decoder& d);
bool decode_matrix(Decoder& d);
bool decode_warpgroup(Decoder& d);
bool decode_register_pool(Decoder& d);
bool decode_async(Decoder& d);
bool decode_memory(Decoder& d);
bool decode_atomic(Decoder& d);
bool decode_move(Decoder& d);
bool decode_convert(Decoder& d);
bool decode_compare(Decoder& d);
bool decode_float(Decoder& d);
bool decode_integer(Decoder& d);
bool decode_bits(Decoder& d);

// mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32, of which a wgmma is made.
void mma_m16n8k16(Warp& warp, const Inst& inst, Mask lanes);

// The handler that reads a special register such as %tid.x, and its mode; null if there is none.
std::pair<Handler, u32> special_register(std::string_view name);
