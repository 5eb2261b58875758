// Names the place that an instruction came from.
#include "ptx/program.h"

// A line that left no machine code has no entry, and is counted with the nearest one before it.
std::vector<std::string> Module::source_of(const Inst& inst) const {
  auto after = syntax.sources.upper_bound(inst.line);
  if (after == syntax.sources.begin()) return {format("PTX line %u", inst.line)};
  return std::prev(after)->second;
}

std::string Module::describe(const Inst& inst) const {
  std::string text;
  for (const std::string& place : source_of(inst)) text += (text.empty() ? "" : " in ") + place;
  text += ": ";
  for (char c : lines.at(inst.line - 1))
    if (!isspace(u8(c)) || text.back() != ' ') text += isspace(u8(c)) ? ' ' : c;
  return text;
}
