#include "ptx/decoder.h"

#include "ops/lanewise.h"

namespace {

constexpr size_t kMaxCallDepth = 32;
constexpr char kHighHalf[] = "#high";  // a 128-bit register is two of 64 bits

u64 place(u32& used, const Variable& variable) {
  used = round_up(used, variable.align) + variable.bytes;
  return used - variable.bytes;
}

}  // namespace

Kernel decode_kernel(Module& module, const Function& entry) {
  Kernel kernel = Decoder(module, entry, kDynamicShared).finish();
  u32 start = round_up(kStaticShared + kernel.static_shared_bytes + kSharedGap, kSharedGap);
  if (start > kDynamicShared) kernel = Decoder(module, entry, start).finish();
  return kernel;
}

Decoder::Decoder(Module& module, const Function& entry, u32 dynamic_shared_start)
    : module_(module), frames_(1) {
  kernel_.module = &module;
  kernel_.name = entry.name;
  kernel_.dynamic_shared_start = dynamic_shared_start;
  kernel_.max_threads = entry.max_threads;
  kernel_.resources = module.resources[entry.name];
  literal(0);  // what an unused operand refers to
  for (const Variable& parameter : entry.parameters) {
    u32 offset = place(kernel_.parameter_bytes, parameter);
    kernel_.parameters.push_back({offset, u32(parameter.bytes)});
    frames_[0].scopes[0][parameter.name] = {Space::Param, offset};
  }
  decode_body(entry);
  kernel_.code.push_back({.flow = Flow::Exit, .line = entry.body.back().line});
}

Kernel Decoder::finish() {
  for (Inst& inst : kernel_.code)
    if (inst.flow == Flow::Branch) inst.target = labels_[inst.target];
  for (auto& table : kernel_.switches)
    for (u32& target : table) target = labels_[target];
  watch_registers(kernel_, widths_.size());
  allocate_registers(kernel_, widths_);
  return std::move(kernel_);
}

void Decoder::decode_body(const Function& function) {
  for (size_t i = 0; i < function.body.size(); ++i) {
    const Statement& s = *(statement_ = &function.body[i]);
    auto& scopes = frames_.back().scopes;
    switch (s.kind) {
      case Statement::Open:
        scopes.emplace_back();
        declare_labels(function.body, i);
        break;
      case Statement::Close:
        scopes.pop_back();
        break;
      case Statement::Declaration:
        declare(s.variable, scopes.back());
        break;
      case Statement::Label:
        labels_[lookup(s.name).value] = kernel_.code.size();
        break;
      case Statement::Targets:
        for (const Arg& label : s.args)
          kernel_.switches[lookup(s.name).value].push_back(lookup(label.name).value);
        break;
      case Statement::Instruction:
        decode_instruction(s);
        break;
    }
  }
}

// A label is visible throughout its braces, even before it is defined.
void Decoder::declare_labels(const std::vector<Statement>& body, size_t open) {
  auto& scope = frames_.back().scopes.back();
  for (size_t i = open + 1, depth = 1; depth > 0; ++i) {
    depth += (body[i].kind == Statement::Open) - (body[i].kind == Statement::Close);
    if (depth == 1 && body[i].kind == Statement::Label) scope[body[i].name] = {Space::Generic, new_label()};
    if (depth == 1 && body[i].kind == Statement::Targets) {
      scope[body[i].name] = {Space::Generic, kernel_.switches.size()};
      kernel_.switches.emplace_back();
    }
  }
}

void Decoder::declare(const Variable& v, std::unordered_map<std::string, Symbol>& scope) {
  if (v.space == Space::Register) {
    for (u32 i = 0; i < std::max(v.range, 1u); ++i) {
      std::string name = v.range ? v.name + std::to_string(i) : v.name;
      if (v.bytes == 16) scope[name + kHighHalf] = {v.space, new_register(2).plane};
      scope[name] = {v.space, new_register(v.bytes > 4 ? 2 : 1).plane, v.type == kPred};
    }
  } else if (v.space == Space::Shared) {
    scope[v.name] = {v.space, v.external ? kernel_.dynamic_shared_start
                                         : kStaticShared + place(kernel_.static_shared_bytes, v)};
  } else if (v.space == Space::Local || v.space == Space::Param) {  // a call's arguments live on the stack
    scope[v.name] = {Space::Local, place(kernel_.local_bytes, v)};
  } else {
    refuse("a variable of this state space must be declared outside functions");
  }
}

Decoder::Symbol Decoder::lookup(const std::string& name) {
  auto& scopes = frames_.back().scopes;
  for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope)
    if (auto found = scope->find(name); found != scope->end()) return found->second;
  if (auto found = module_.symbols.find(name); found != module_.symbols.end())
    return {found->second.space, found->second.address};
  if (!module_shared_.contains(name)) {  // shared memory is spent only on the variables that a kernel names
    auto variable = std::ranges::find(module_.syntax.variables, name, &Variable::name);
    if (variable == module_.syntax.variables.end()) refuse(name + " is not known");
    declare(*variable, module_shared_);
  }
  return module_shared_[name];
}

void Decoder::decode_instruction(const Statement& statement) {
  std::string_view rest = statement.name;
  opcode = rest.substr(0, rest.find('.'));
  modifiers_.clear();
  for (rest.remove_prefix(opcode.size()); !rest.empty(); rest.remove_prefix(modifiers_.back().size() + 1))
    modifiers_.push_back(rest.substr(1, rest.find('.', 1) - 1));

  size_t first = kernel_.code.size();
  if (!(decode_control(*this) || decode_warp(*this) || decode_matrix(*this) || decode_warpgroup(*this) ||
        decode_register_pool(*this) || decode_async(*this) || decode_memory(*this) || decode_atomic(*this) ||
        decode_move(*this) || decode_convert(*this) || decode_compare(*this) || decode_float(*this) ||
        decode_integer(*this) || decode_bits(*this)))
    refuse("the opcode is not implemented");
  if (!modifiers_.empty()) refuse("the modifier ." + std::string(modifiers_[0]) + " is not implemented");
  if (first < kernel_.code.size()) kernel_.code[first].counted = true;
}

void Decoder::refuse(const std::string& why) const {
  throw Fault{CUDA_ERROR_INVALID_PTX, "unsupported PTX",
              why + " at " + module_.describe({.line = statement_->line})};
}

const Arg& Decoder::arg(size_t index) const {
  if (index >= arg_count()) refuse("an operand is missing");
  return statement_->args[index];
}

std::vector<Arg> Decoder::elements(size_t index) const {
  return arg(index).kind == Arg::List ? arg(index).items : std::vector{arg(index)};
}

std::vector<Arg> Decoder::halves(size_t index) const {
  std::vector<Arg> parts = elements(index);
  if (parts.size() == 1) parts.push_back({.kind = Arg::Name, .name = parts[0].name + kHighHalf});
  if (parts.size() != 2) refuse();
  return parts;
}

bool Decoder::has(std::string_view modifier) const { return std::ranges::count(modifiers_, modifier); }

bool Decoder::take(std::string_view modifier) {
  auto found = std::ranges::find(modifiers_, modifier);
  return found != modifiers_.end() && (modifiers_.erase(found), true);
}

int Decoder::take_one(std::initializer_list<std::string_view> modifiers) {
  for (const auto& modifier : modifiers)
    if (take(modifier)) return &modifier - modifiers.begin();
  return -1;
}

int Decoder::need_one(std::initializer_list<std::string_view> modifiers) {
  int index = take_one(modifiers);
  if (index < 0) refuse();
  return index;
}

Type Decoder::take_type() {
  for (std::string_view modifier : modifiers_)
    if (Type type = Type::named(modifier); type.kind) return take(modifier), type;
  refuse("the type is not implemented");
}

Type Decoder::last_type() const {
  for (auto modifier = modifiers_.rbegin(); modifier != modifiers_.rend(); ++modifier)
    if (Type type = Type::named(*modifier); type.kind) return type;
  return {};
}

Space Decoder::take_space() {
  if (take("global")) return Space::Global;
  // Clusters have one block here, so the cluster's shared memory is the block's.
  if (take_one({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::Shared;
  if (take_one({"param", "param::entry", "param::func"}) >= 0) return Space::Param;
  return take("local") ? Space::Local : take("const") ? Space::Const : Space::Generic;
}

Operand Decoder::new_register(u8 planes) {
  widths_.push_back(planes);
  return {u32(widths_.size() - 1), Operand::Registers};
}

u32 Decoder::new_label() {
  labels_.push_back(0);
  return labels_.size() - 1;
}

Operand Decoder::temporary() { return new_register(2); }

Operand Decoder::literal(u64 value) {
  auto [entry, added] = literals_.try_emplace(value, kernel_.literals.size());
  if (added)
    for (u32 half : {u32(value), u32(value >> 32)})
      std::ranges::fill(kernel_.literals.emplace_back().lane, half);
  return {entry->second, Operand::Literals};
}

Operand Decoder::source(const Arg& arg, Type type) {
  if (arg.kind == Arg::Integer) return literal(type == kPred ? arg.value != 0 : arg.value);
  if (arg.kind == Arg::Single)
    return literal(type == kF64 ? std::bit_cast<u64>(double(std::bit_cast<float>(u32(arg.value))))
                                : arg.value);
  if (arg.kind == Arg::Double)
    return literal(type == kF32 ? std::bit_cast<u32>(float(std::bit_cast<double>(arg.value))) : arg.value);
  if (arg.kind != Arg::Name) refuse("a scalar operand is expected");
  if (arg.name == "WARP_SZ") return literal(kLanes);
  if (auto [read, mode] = special_register(arg.name); read) {
    Operand value = temporary();
    Inst& inst = emit(read, {value}, {});
    inst.mode = mode;
    inst.flow = Flow::Poll;  // only the clocks do yield
    return value;
  }
  Symbol symbol = lookup(arg.name);
  if (symbol.space != Space::Register) return literal(symbol.value + arg.value);
  Operand value{u32(symbol.value), Operand::Registers};
  if (!arg.negated && !arg.value) return value;
  Operand derived = temporary();
  if (arg.negated)
    emit(lanewise([](u32 p) { return ~p & 1; }), {derived}, {value});
  else if (is_wide(arg))
    emit(lanewise([](u64 a, u64 b) { return a + b; }), {derived}, {value, literal(arg.value)});
  else
    emit(lanewise([](u32 a, u32 b) { return a + b; }), {derived}, {value, literal(arg.value)});
  return derived;
}

Operand Decoder::result(const Arg& arg) {
  if (arg.name == "_") return temporary();
  if (arg.kind != Arg::Name || lookup(arg.name).space != Space::Register) refuse("a register is expected");
  return {u32(lookup(arg.name).value), Operand::Registers};
}

bool Decoder::is_wide(const Arg& arg) {
  if (arg.name.empty() || arg.name == "_") return false;
  Symbol symbol = lookup(arg.name);
  return symbol.space == Space::Register && widths_[symbol.value] == 2;
}

Decoder::Pointer Decoder::pointer(size_t index, Space space) {
  const Arg& address = arg(index);
  if (address.kind != Arg::Address) refuse("an address is expected");
  if (address.name.empty()) return {literal(0), space, false, address.value};
  Symbol symbol = lookup(address.name);
  if (symbol.space != Space::Register) return {literal(symbol.value), symbol.space, false, address.value};
  bool narrow = !is_wide(address) || (space != Space::Global && space != Space::Generic);
  return {{u32(symbol.value), Operand::Registers}, space, narrow, address.value};
}

Inst& Decoder::emit(Handler run, const std::vector<Operand>& results, const std::vector<Operand>& sources) {
  Inst inst{.run = run, .results = u8(results.size()), .line = statement_->line};
  if (results.size() + sources.size() > inst.op.size()) refuse("it has too many operands");
  std::ranges::copy(sources, std::ranges::copy(results, inst.op.begin()).out);
  if (const Arg& guard = statement_->guard; guard.kind == Arg::Name) {
    inst.guarded = true;
    inst.guard_negated = guard.negated;
    inst.guard = result(guard);
  }
  return kernel_.code.emplace_back(inst);
}

Inst& Decoder::emit_simple(Handler run, Type type) {
  if (!run) refuse();
  std::vector<Operand> sources;
  for (size_t i = 1; i < arg_count(); ++i) sources.push_back(source(i, type));
  return emit(run, {result(0)}, sources);
}

void Decoder::extend(const Arg& arg, Type type) {
  if (type.bits == 64 || !is_wide(arg)) return;
  emit(type.kind == Type::Signed ? lanewise([](s32 a) { return s64(a); })
                                 : lanewise([](u32 a) { return u64(a); }),
       {result(arg)}, {result(arg)});
}

void Decoder::emit_branch(const std::string& label) {
  Inst& inst = emit(nullptr, {}, {});
  inst.flow = Flow::Branch;
  inst.target = lookup(label).value;
}

void Decoder::emit_switch(Operand index, const std::string& table) {
  Inst& inst = emit(nullptr, {}, {index});
  inst.flow = Flow::Switch;
  inst.target = lookup(table).value;
}

void Decoder::emit_return() {
  Inst& inst = emit(nullptr, {}, {});
  inst.flow = frames_.size() == 1 ? Flow::Exit : Flow::Branch;
  inst.target = frames_.back().end_label;
}

bool Decoder::emit_call(const std::string& name, const std::vector<Arg>& results,
                        const std::vector<Arg>& arguments) {
  auto found = module_.syntax.functions.find(name);
  if (found == module_.syntax.functions.end()) return false;
  if (frames_.size() > kMaxCallDepth) refuse("recursion is not implemented");
  const Function& callee = found->second;
  Frame frame{.end_label = new_label()};
  for (size_t i = 0; i < results.size(); ++i)
    frame.scopes[0][callee.results.at(i).name] = lookup(results[i].name);
  for (size_t i = 0; i < arguments.size(); ++i)
    frame.scopes[0][callee.parameters.at(i).name] = lookup(arguments[i].name);
  if (statement_->guard.kind == Arg::Name) {
    Inst& skip = emit(nullptr, {}, {});
    skip.flow = Flow::Branch;
    skip.guard_negated ^= true;
    skip.target = frame.end_label;
  }
  frames_.push_back(std::move(frame));
  decode_body(callee);
  labels_[frames_.back().end_label] = kernel_.code.size();
  frames_.pop_back();
  return true;
}
