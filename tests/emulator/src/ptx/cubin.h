// What the emulator takes from a CUBIN: the PTX that -lineinfo embeds, its source lines, and ptxas's counts.
#pragma once

#include "ptx/syntax.h"

struct Resources {
  u32 registers = 32;  // assumed for plain PTX, which ptxas has not seen
  u32 stack_bytes = 0;
};

struct Image {
  bool is_cubin = false;
  std::string ptx;
  SourceMap sources;
  std::map<std::string, Resources> resources;
};

// `data` is a CUBIN, or PTX text that ends in a NUL.
Image read_image(const char* data);
