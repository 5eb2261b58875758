#include "ptx/cubin.h"

#include <elf.h>

namespace {

struct Cursor {
  const char* at;

  template <class T>
  T read() {
    T value;
    memcpy(&value, at, sizeof value);
    at += sizeof value;
    return value;
  }
  s64 leb128(bool is_signed = false) {
    for (u64 value = 0, shift = 0;;) {
      u8 byte = read<u8>();
      value |= u64(byte & 127) << shift;
      shift += 7;
      if (byte < 128) return is_signed && (byte & 64) ? value | ~u64(0) << shift : value;
    }
  }
  std::string string() {
    std::string text = at;
    at += text.size() + 1;
    return text;
  }
};

struct Elf {
  const char* data;

  Elf64_Shdr header(int index) const {
    return Cursor{data + Cursor{data}.read<Elf64_Ehdr>().e_shoff + index * sizeof(Elf64_Shdr)}
        .read<Elf64_Shdr>();
  }
  std::string_view section(std::string_view name) const {
    auto file = Cursor{data}.read<Elf64_Ehdr>();
    for (int i = 0; i < file.e_shnum; ++i)
      if (Elf64_Shdr s = header(i); name == data + header(file.e_shstrndx).sh_offset + s.sh_name)
        return {data + s.sh_offset, s.sh_size};
    return {};
  }
  Elf64_Sym symbol(u32 index) const {
    return Cursor{section(".symtab").data() + index * sizeof(Elf64_Sym)}.read<Elf64_Sym>();
  }
};

using CodeAddress = std::pair<u32, u64>;  // a .text section and an offset in it

struct LineRow {
  CodeAddress address;
  std::string file;
  u32 line;
  u32 caller;  // the 1-based row of the call that this one was inlined at, or 0
};

// The code address that each relocated offset of a section stands for.
std::map<u64, CodeAddress> relocations(const Elf& elf, const std::string& name) {
  std::map<u64, CodeAddress> found;
  for (bool with_addend : {false, true}) {
    std::string_view table = elf.section((with_addend ? ".rela" : ".rel") + name);
    for (Cursor in{table.data()}; in.at < table.data() + table.size();) {
      auto entry = in.read<Elf64_Rel>();
      Elf64_Sym symbol = elf.symbol(ELF64_R_SYM(entry.r_info));
      found[entry.r_offset] = {symbol.st_shndx, symbol.st_value + (with_addend ? in.read<s64>() : 0)};
    }
  }
  return found;
}

// Runs a DWARF 2 line program. NVIDIA's extended opcode 0x90 names the row of the inlining call.
std::vector<LineRow> line_table(const Elf& elf, const std::string& name) {
  std::string_view section = elf.section(name);
  auto relocated = relocations(elf, name);
  std::vector<LineRow> rows;
  for (Cursor in{section.data()}; in.at < section.data() + section.size();) {
    u32 length = in.read<u32>();
    const char* end = in.at + length;
    in.read<u16>();
    u32 header_length = in.read<u32>();
    const char* program = in.at + header_length;
    u8 step = in.read<u8>();
    in.read<u8>();
    s8 line_base = in.read<s8>();
    u8 line_range = in.read<u8>(), opcode_base = in.read<u8>();
    const char* argument_counts = in.at;
    in.at += opcode_base - 1;
    while (!in.string().empty()) continue;  // directories
    std::vector<std::string> files(1);
    for (std::string file; !(file = in.string()).empty(); in.leb128(), in.leb128(), in.leb128())
      files.push_back(file.substr(file.rfind('/') + 1));

    CodeAddress address;
    u32 file = 1, line = 1, caller = 0, sequence = rows.size();
    auto append = [&] { rows.push_back({address, file < files.size() ? files[file] : "", line, caller}); };
    for (in.at = program; in.at < end;) {
      u8 opcode = in.read<u8>();
      if (opcode >= opcode_base) {
        address.second += (opcode - opcode_base) / line_range * step;
        line += line_base + (opcode - opcode_base) % line_range;
        append();
      } else if (opcode == 0) {
        u64 size = in.leb128();
        Cursor body = in;
        in.at += size;
        u8 extended = body.read<u8>();
        if (extended == 1) file = line = 1, caller = 0, sequence = rows.size();
        if (extended == 2) address = relocated[body.at - section.data()];
        if (extended == 0x90 && (caller = body.leb128())) caller += sequence;
      } else {
        switch (opcode) {
          case 1:
            append();
            break;
          case 2:
            address.second += in.leb128() * step;
            break;
          case 3:
            line += in.leb128(true);
            break;
          case 4:
            file = in.leb128();
            break;
          case 8:
            address.second += (255 - opcode_base) / line_range * step;
            break;
          case 9:
            address.second += in.read<u16>();
            break;
          default:
            for (int i = 0; i < argument_counts[opcode - 1]; ++i) in.leb128();
        }
      }
    }
  }
  return rows;
}

// The embedded PTX has lost its .loc directives. But one table maps machine code to PTX lines and another
// maps it to source lines, so joining them on the code address brings the source lines back.
SourceMap join_line_tables(const Elf& elf) {
  std::vector<LineRow> source = line_table(elf, ".debug_line");
  std::map<CodeAddress, u32> rows;
  for (u32 i = 0; i < source.size(); ++i) rows[source[i].address] = i + 1;
  std::map<CodeAddress, u32> ptx_lines;
  for (const LineRow& row : line_table(elf, ".nv_debug_line_sass")) ptx_lines[row.address] = row.line;
  SourceMap map;
  for (auto [address, line] : ptx_lines) {
    auto after = rows.upper_bound(address);
    if (after == rows.begin() || map.contains(line)) continue;
    for (u32 i = std::prev(after)->second; i; i = source[i - 1].caller < i ? source[i - 1].caller : 0)
      map[line].push_back(format("%s:%u", source[i - 1].file.c_str(), source[i - 1].line));
  }
  return map;
}

std::map<std::string, Resources> read_resources(const Elf& elf) {
  constexpr u8 kSized = 4, kRegisterCount = 0x2f, kStackSize = 0x12;
  std::map<std::string, Resources> resources;
  std::string_view info = elf.section(".nv.info");
  for (Cursor in{info.data()}; in.at < info.data() + info.size();) {
    u8 form = in.read<u8>(), attribute = in.read<u8>();
    u16 size = in.read<u16>();
    if (form != kSized) continue;
    Cursor body = in;
    in.at += size;
    if (attribute != kRegisterCount && attribute != kStackSize) continue;
    Resources& r = resources[elf.section(".strtab").data() + elf.symbol(body.read<u32>()).st_name];
    (attribute == kRegisterCount ? r.registers : r.stack_bytes) = body.read<u32>();
  }
  return resources;
}

}  // namespace

Image read_image(const char* data) {
  if (strncmp(data, ELFMAG, SELFMAG) != 0) return {.ptx = data};
  Elf elf{data};
  Image image{true, std::string(elf.section(".nv_debug_ptx_txt"))};
  if (image.ptx.empty())
    throw Fault{CUDA_ERROR_INVALID_IMAGE, "unsupported image",
                "this CUBIN holds no PTX for the emulator to run; compile it with -lineinfo"};
  std::ranges::replace(image.ptx, '\0', '\n');
  image.sources = join_line_tables(elf);
  image.resources = read_resources(elf);
  return image;
}
