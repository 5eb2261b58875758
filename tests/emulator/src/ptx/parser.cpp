// A recursive-descent parser for PTX.
#include <cctype>
#include <tuple>

#include "ptx/syntax.h"

Type Type::named(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> kTypes[] = {{"pred", kPred},
                                                                 {"b8", {Untyped, 8}},
                                                                 {"b16", {Untyped, 16}},
                                                                 {"b32", {Untyped, 32}},
                                                                 {"b64", {Untyped, 64}},
                                                                 {"u4", {Unsigned, 4}},
                                                                 {"u8", {Unsigned, 8}},
                                                                 {"u16", {Unsigned, 16}},
                                                                 {"u32", kU32},
                                                                 {"u64", kU64},
                                                                 {"s4", {Signed, 4}},
                                                                 {"s8", {Signed, 8}},
                                                                 {"s16", {Signed, 16}},
                                                                 {"s32", {Signed, 32}},
                                                                 {"s64", {Signed, 64}},
                                                                 {"f16", kF16},
                                                                 {"f16x2", {Float, 16, true}},
                                                                 {"f32", kF32},
                                                                 {"f64", kF64},
                                                                 {"bf16", {BFloat, 16}},
                                                                 {"bf16x2", {BFloat, 16, true}},
                                                                 {"tf32", {TensorFloat, 32}},
                                                                 {"b128", {Untyped, 128}}};
  for (auto [spelling, type] : kTypes)
    if (spelling == name) return type;
  return {};
}

namespace {

bool is_word(char c) { return isalnum(u8(c)) || c == '_' || c == '$' || c == '%' || c == '.'; }

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { next(); }

  Syntax module() {
    while (!token_.empty()) {
      if (accept(".version")) {
        syntax_.version = atoi(std::string(next()).c_str());
      } else if (accept(".address_size")) {
        next();
      } else if (accept(".target")) {
        syntax_.target_only = token_.ends_with('a');
        syntax_.target = atoi(std::string(next().substr(3)).c_str());
        while (accept(",")) next();
      } else if (token_ == ".file") {
        auto words = rest_of_line();
        auto path = words.at(2).substr(1, words[2].size() - 2);
        files_[integer(words[1])] = path.substr(path.rfind('/') + 1);
      } else if (accept(".section")) {
        skip_past("}");
      } else if (accept(".pragma")) {
        skip_past(";");
      } else if (!accept(".visible") && !accept(".weak") && !accept(".common")) {
        definition();
      }
    }
    for (auto& [line, chain] : locations_)
      for (auto [file, row, column] : chain)
        syntax_.sources[line].push_back(format("%s:%lu", files_[file].c_str(), row));
    return std::move(syntax_);
  }

 private:
  using Place = std::tuple<u64, u64, u64>;  // file, line, column

  [[noreturn]] void fail(const char* wanted) const {
    throw Fault{CUDA_ERROR_INVALID_PTX, "unsupported PTX",
                format("expected %s at PTX line %u, found '%s'", wanted, line_, std::string(token_).c_str())};
  }

  void skip_blanks() {
    for (size_t end; at_ < text_.size(); at_ = end) {
      if (isspace(u8(text_[at_]))) {
        end = at_ + 1;
      } else if (text_.substr(at_, 2) == "//") {
        end = std::min(text_.find('\n', at_), text_.size());
      } else if (text_.substr(at_, 2) == "/*") {
        end = std::min(text_.find("*/", at_), text_.size() - 2) + 2;
      } else {
        return;
      }
      line_ += std::count(text_.begin() + at_, text_.begin() + end, '\n');
    }
  }

  // Returns the current token and moves on. A word includes its dots and double colons.
  std::string_view next() {
    std::string_view current = token_;
    if (at_ > 0 && current.empty()) fail("more text");
    skip_blanks();
    size_t start = at_;
    while (at_ < text_.size() && (is_word(text_[at_]) || text_.substr(at_, 2) == "::"))
      at_ += text_[at_] == ':' ? 2 : 1;
    if (at_ == start && at_ < text_.size())
      at_ = text_[at_] == '"' ? std::min(text_.find('"', at_ + 1), text_.size() - 1) + 1 : at_ + 1;
    token_ = text_.substr(start, at_ - start);
    return current;
  }

  bool accept(std::string_view token) { return token_ == token && (next(), true); }
  void expect(const char* token) {
    if (!accept(token)) fail(token);
  }
  void skip_past(std::string_view token) {
    while (next() != token) continue;
  }
  std::vector<std::string_view> rest_of_line() {
    std::vector<std::string_view> words;
    for (u32 line = line_; line_ == line && !token_.empty();) words.push_back(next());
    return words;
  }
  static u64 integer(std::string_view word) { return strtoull(std::string(word).c_str(), nullptr, 0); }

  void definition() {
    bool external = accept(".extern");
    if (token_ != ".entry" && token_ != ".func") {
      for (Variable& variable : declaration()) {
        variable.external = external;
        syntax_.variables.push_back(std::move(variable));
      }
      return;
    }
    Function function;
    function.entry = next() == ".entry";
    function.results = parameters();
    function.name = next();
    function.parameters = parameters();
    while (token_ != "{") {
      if (accept(";")) return;  // only a prototype
      if (accept(".maxntid") || accept(".reqntid")) {
        function.max_threads = integer(next());
        while (accept(",")) function.max_threads *= integer(next());
      } else if (next() == ".pragma") {
        skip_past(";");
      }
    }
    int depth = 0;
    do {
      depth += (token_ == "{") - (token_ == "}");
      statement(function.body);
    } while (depth > 0);
    syntax_.functions[function.name] = std::move(function);
  }

  std::vector<Variable> parameters() {
    std::vector<Variable> list;
    if (accept("("))
      for (; !accept(")"); accept(",")) list.push_back(declarator(specifiers()));
    return list;
  }

  Variable specifiers() {
    static constexpr std::pair<std::string_view, Space> kSpaces[] = {
        {"reg", Space::Register}, {"global", Space::Global}, {"shared", Space::Shared},
        {"local", Space::Local},  {"param", Space::Param},   {"const", Space::Const}};
    Variable variable;
    bool pointee = false;  // what follows .ptr describes the memory pointed to
    while (token_.starts_with('.')) {
      for (std::string_view rest = next(); !rest.empty();) {
        std::string_view word = rest.substr(1, rest.find('.', 1) - 1);
        rest.remove_prefix(word.size() + 1);
        auto space = std::ranges::find(kSpaces, word, [](auto& entry) { return entry.first; });
        if (word == "align") {
          u32 align = integer(next());
          if (!pointee) variable.align = align;
        } else if (word == "ptr") {
          pointee = true;
        } else if (space != std::end(kSpaces)) {
          if (!pointee) variable.space = space->second;
        } else if (variable.type = Type::named(word); !variable.type.kind) {
          fail("a known type before this");
        }
      }
    }
    if (!variable.type.kind) fail("a declaration");
    variable.bytes = variable.type.bits / 8 << variable.type.pair;
    variable.align = std::max<u32>(variable.align, variable.bytes);
    return variable;
  }

  Variable declarator(Variable variable) {
    variable.name = next();
    if (accept("<")) variable.range = integer(next()), expect(">");
    for (; accept("["); expect("]")) variable.bytes *= token_ == "]" ? 0 : integer(next());
    if (accept("=")) {
      Arg value = argument();
      variable.initial = value.kind == Arg::List ? std::move(value.items) : std::vector{value};
    }
    return variable;
  }

  std::vector<Variable> declaration() {
    Variable common = specifiers();
    std::vector<Variable> list;
    do list.push_back(declarator(common));
    while (accept(","));
    expect(";");
    return list;
  }

  // .loc file line column [, function_name label, inlined_at file line column]
  void location() {
    u32 line = line_;
    auto words = rest_of_line();
    auto place = [&](size_t i) {
      return Place{integer(words.at(i)), integer(words.at(i + 1)), integer(words.at(i + 2))};
    };
    std::vector<Place> chain;
    if (size_t i = std::ranges::find(words, "inlined_at") - words.begin(); i < words.size())
      chain = chains_.try_emplace(place(i + 1), 1, place(i + 1)).first->second;
    chain.insert(chain.begin(), place(1));
    locations_[line] = chains_[place(1)] = chain;
  }

  void statement(std::vector<Statement>& body) {
    Statement s{.line = line_};
    if (token_ == ".loc") return location();
    if (accept(".pragma")) return skip_past(";");
    if (accept(";")) return;
    if (token_.starts_with('.')) {
      for (Variable& variable : declaration())
        body.push_back({.kind = Statement::Declaration, .line = s.line, .variable = std::move(variable)});
      return;
    }
    if (token_ == "{" || token_ == "}") {
      s.kind = next() == "{" ? Statement::Open : Statement::Close;
    } else {
      if (accept("@")) s.guard = argument();
      s.name = next();
      if (accept(":")) s.kind = accept(".branchtargets") ? Statement::Targets : Statement::Label;
      if (s.kind != Statement::Label) {
        while (token_.starts_with('.')) s.name += next();
        for (; !accept(";"); accept(",")) s.args.push_back(argument());
      }
    }
    body.push_back(std::move(s));
  }

  Arg literal(bool negative) {
    std::string word(next());
    Arg arg;
    char radix = word.size() > 2 && word[0] == '0' ? tolower(word[1]) : 0;
    if (radix == 'f' || radix == 'd') {
      arg.kind = radix == 'f' ? Arg::Single : Arg::Double;
      arg.value = strtoull(word.c_str() + 2, nullptr, 16) ^ (u64(negative) << (radix == 'f' ? 31 : 63));
    } else if (word.find('.') != word.npos) {
      arg.kind = Arg::Double;
      arg.value = std::bit_cast<s64>(strtod(word.c_str(), nullptr) * (negative ? -1 : 1));
    } else {
      u64 value = radix == 'b' ? strtoull(word.c_str() + 2, nullptr, 2) : integer(word);
      arg.value = negative ? -value : value;
    }
    return arg;
  }

  Arg primary() {
    Arg arg;
    if (token_ == "{" || token_ == "(") {
      const char* close = next() == "{" ? "}" : ")";
      for (arg.kind = Arg::List; !accept(close); accept(",")) arg.items.push_back(argument());
    } else if (accept("[")) {
      arg = argument();
      arg.kind = Arg::Address;
      expect("]");
    } else if (bool negative = accept("-"); negative || (!token_.empty() && isdigit(u8(token_[0])))) {
      arg = literal(negative);
    } else {
      arg.negated = accept("!");
      if (token_.empty() || !is_word(token_[0])) fail("an operand");
      arg.kind = Arg::Name;
      arg.name = next();
      if (arg.name == "generic" && accept("(")) arg.name = next(), expect(")");
    }
    return arg;
  }

  Arg argument() {
    Arg arg = primary();
    while (accept("+") || token_ == "-") arg.value += primary().value;
    if (accept("|")) return {.kind = Arg::List, .items = {arg, primary()}};
    return arg;
  }

  std::string_view text_, token_;
  size_t at_ = 0;
  u32 line_ = 1;
  Syntax syntax_;
  std::map<u64, std::string> files_;
  std::map<Place, std::vector<Place>> chains_;
  std::map<u32, std::vector<Place>> locations_;
};

}  // namespace

Syntax parse_ptx(std::string_view text) { return Parser(text).module(); }
