#include "races/clock.h"

namespace {

// The same joins are asked for again and again: by each lane, each warp and each poll.
template <class T>
struct Memo {
  struct Entry {
    std::shared_ptr<const T> a, b, result;
  };
  std::array<Entry, 1024> entries;

  template <class F>
  std::shared_ptr<const T> get(const std::shared_ptr<const T>& a, const std::shared_ptr<const T>& b,
                               F compute) {
    Entry& entry = entries[mix(mix(u64(a.get())) + u64(b.get())) % entries.size()];
    if (entry.a != a || entry.b != b) entry = {a, b, compute()};
    return entry.result;
  }
};

}  // namespace

Clock::Shared Clock::later(const Shared& a, const Shared& b) {
  if (!a || !b || a == b) return a ? a : b;
  size_t common = std::min(a->size(), b->size());
  u32 a_leads = a->size() > common, b_leads = b->size() > common;
  const u32 *x = a->data(), *y = b->data();
  for (size_t i = 0; i < common; ++i) a_leads |= x[i] > y[i], b_leads |= y[i] > x[i];
  if (!a_leads || !b_leads) return b_leads ? b : a;
  Times out = a->size() > common ? *a : *b;
  for (size_t i = 0; i < common; ++i) out[i] = std::max(x[i], y[i]);
  return std::make_shared<const Times>(std::move(out));
}

std::shared_ptr<const Clock::Blocks> Clock::later(const std::shared_ptr<const Blocks>& a,
                                                  const std::shared_ptr<const Blocks>& b) {
  if (!a || !b || a == b) return a ? a : b;
  static auto& memo = *new Memo<Blocks>;
  return memo.get(a, b, [&] {
    Blocks out;
    for (auto x = a->begin(), y = b->begin(); x != a->end() || y != b->end();) {
      if (y == b->end() || (x != a->end() && x->first < y->first))
        out.push_back(*x++);
      else if (x == a->end() || y->first < x->first)
        out.push_back(*y++);
      else
        out.emplace_back(x->first, later(x->second, y->second)), ++x, ++y;
    }
    return out == *a ? a : out == *b ? b : std::make_shared<const Blocks>(std::move(out));
  });
}

const Clock::Shared& Clock::times_of(u32 block) const {
  static const Shared& none = *new Shared;
  if (block == home_) return local_;
  if (!remote_) return none;
  auto found = std::ranges::lower_bound(*remote_, block, {}, &Blocks::value_type::first);
  return found != remote_->end() && found->first == block ? found->second : none;
}

Mask Clock::covers(u32 block, u32 row, u32 time) const {
  const Shared& times = times_of(block);
  if (!times || times->size() <= row * kLanes) return 0;
  const u32* known = times->data() + row * kLanes;
  Mask mask = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) mask |= Mask(known[lane] >= time) << lane;
  return mask;
}

Clock Clock::joined(const Clock& other) const {
  if (home_ == kNoHome) return other;
  Clock out(home_);
  out.local_ = later(local_, other.times_of(home_));
  out.remote_ = later(remote_, other.remote_);
  if (other.home_ != home_ && other.local_)
    if (const Shared& known = out.times_of(other.home_); later(known, other.local_) != known)
      out.remote_ = later(out.remote_, std::make_shared<const Blocks>(Blocks{{other.home_, other.local_}}));
  return out;
}
