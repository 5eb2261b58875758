// What each 16 bytes of memory remember of the accesses to them.
#pragma once

#include <unordered_map>

#include "ptx/program.h"

constexpr u32 kGranule = 16;

// How memory was accessed.
struct Manner {
  bool writes = false;
  bool non_coherent = false;
  bool bulk = false;    // through the async proxy
  bool narrow = false;  // strong, but only within its block
  u8 atomic_bytes = 0;  // of each element of a strong access; 0 for a weak one

  auto operator<=>(const Manner&) const = default;
};

struct Record {
  u32 block;
  u32 time;
  Mask agents;  // of the row
  u32 pc;
  u16 row;
  u16 bytes;  // of the granule, as a mask
  Manner manner;
  bool follows_write = true;  // no write to its bytes has come since
  u16 issuer;                 // a thread, for messages

  auto identity() const { return std::tuple(block, row, agents, bytes, manner); }
};

class History {
 public:
  std::vector<Record> records;

  // An agent's later access stands for its earlier ones of the same manner.
  void add(const Record& record) {
    constexpr size_t kRecent = 8;
    for (size_t i = records.size(), stop = i - std::min(i, kRecent); i-- > stop;)
      if (records[i].identity() == record.identity()) return void(records[i] = record);
    if (records.size() > kRecent && records.size() == records.capacity()) {
      std::ranges::sort(records, {}, [](const Record& r) { return std::pair(r.identity(), ~r.time); });
      records.erase(std::ranges::unique(records, {}, &Record::identity).begin(), records.end());
      records.reserve(2 * records.size());
    }
    u8 width = record.manner.narrow ? 0 : record.manner.atomic_bytes;
    atomic_bytes_ = records.empty() || atomic_bytes_ == width ? width : 0;
    records.push_back(record);
  }

  void forget(u16 bytes) {
    for (Record& record : records) record.bytes &= ~bytes;
    std::erase_if(records, [](const Record& record) { return !record.bytes; });
  }

  // Whether an access is sure to be morally strong towards every record, so that none need be looked at.
  bool all_strong_with(Manner manner) const {
    return atomic_bytes_ && manner.atomic_bytes == atomic_bytes_ && !manner.narrow;
  }

 private:
  u8 atomic_bytes_ = 0;  // that all records share, at device scope
};

struct Granule {
  History writes, reads;
};

class Shadow {
 public:
  Granule& at(u64 address) {
    u64 page = address / kPage;
    if (!last_ || page != last_page_) last_ = &pages_[last_page_ = page];
    return (*last_)[address % kPage / kGranule];
  }

 private:
  static constexpr u32 kPage = 1024;
  using Page = std::array<Granule, kPage / kGranule>;
  std::unordered_map<u64, Page> pages_;
  Page* last_ = nullptr;
  u64 last_page_ = 0;
};
