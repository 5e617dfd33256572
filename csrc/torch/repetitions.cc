#include "csrc/torch/repetitions.h"

#include <map>

#include "csrc/torch/cut_limits.h"

namespace torch_xla_triton::tensors {
namespace {

using Place = Timeline::Place;
using Range = Timeline::Range;
// Each is the first place of a part. In ascending order.
using Cuts = std::vector<Place>;

// Fewer calls of an updated model belong to the same step, as in adversarial training.
constexpr size_t kCallsAfterUpdate = 4;

// A value that products take, such as a layer's weights.
struct Factor {
  Place source;
  std::vector<Place> users;
};

// In the order of their first uses.
std::vector<Factor> FactorsOf(const Timeline& timeline) {
  std::vector<Factor> factors;
  std::map<std::pair<const void*, size_t>, size_t> numbers;
  for (Place place = 0; place < timeline.whole().end; ++place) {
    const Timeline::Entry& entry = timeline.entries[place];
    for (size_t i = 0; entry.cost.products && i < entry.operands.size(); ++i) {
      Place from;
      torch::lazy::Output source = timeline.SourceOf(place, i, &from);
      const void* identity = IsLeaf(*source.node) ? BufferOf(source.node).get() : nullptr;
      if (from != Timeline::kLeaf) identity = source.node;
      if (!identity || ShapeOf(*source.node, source.index).is_scalar()) continue;
      auto [number, is_new] = numbers.emplace(std::pair(identity, source.index), factors.size());
      if (is_new) factors.push_back({from, {}});
      factors[number->second].users.push_back(place);
    }
  }
  return factors;
}

// Where each block of products starts that needs no earlier product. A block starts with the first
// node that prepares for it, so what only adds up results stays with the block before.
// With `after_update`, it may need weights that an earlier block has updated.
Cuts StartsOfBlocks(const Timeline& timeline, bool after_update) {
  const auto& entries = timeline.entries;
  const Place end = timeline.whole().end;
  // State that is updated again and again, such as running statistics, does not join calls.
  auto for_each_need = [&](Place place, auto visit) {
    for (size_t i = 0; i < entries[place].operands.size(); ++i) {
      const torch::lazy::Output& value = entries[place].node->operand(i);
      const Place source = entries[place].operands[i];
      if (source == Timeline::kLeaf || (after_update && entries[source].is_written)) continue;
      if (!timeline.earlier_values.count({value.node, value.index})) visit(source);
    }
  };
  std::vector<Place> first_product(end, end);
  for (Place place = 0; place < end; ++place) {
    if (entries[place].cost.products) first_product[place] = place;
    for_each_need(place, [&](Place operand) {
      first_product[place] = std::min(first_product[place], first_product[operand]);
    });
  }
  Cuts starts;
  std::vector<bool> feeds_product(end);
  Place earliest_needed = end, start = end;
  for (Place place = end; place--;) {
    if (entries[place].cost.products) {
      if (start < end && earliest_needed > place) starts.push_back(start);
      earliest_needed = std::min(earliest_needed, first_product[place]);
    } else if (!feeds_product[place]) {
      continue;
    }
    start = place;
    for_each_need(place, [&](Place operand) { feeds_product[operand] = true; });
  }
  std::reverse(starts.begin(), starts.end());
  return starts;
}

size_t BlockOf(const Cuts& starts, Place place) {
  return std::upper_bound(starts.begin(), starts.end(), place) - starts.begin();
}

Cuts CutIndependentCalls(const Timeline& timeline, const std::vector<Factor>& factors, size_t least,
                         bool after_update) {
  const Cuts starts = StartsOfBlocks(timeline, after_update);
  Cuts best;
  Place after_weights = 0;
  for (const Factor& factor : factors) {
    const bool is_pending = factor.source != Timeline::kLeaf;
    if (after_update && !(is_pending && timeline.entries[factor.source].is_written)) continue;
    Cuts cuts;
    for (size_t i = 1; i < factor.users.size(); ++i) {
      size_t block = BlockOf(starts, factor.users[i]);
      if (block != BlockOf(starts, factor.users[i - 1])) cuts.push_back(starts[block - 1]);
    }
    if (cuts.size() + 1 < least) continue;
    if (is_pending) after_weights = std::max(after_weights, factor.source + 1);
    if (size_t first = BlockOf(starts, factor.users[0]); after_update && first)
      cuts.insert(cuts.begin(), starts[first - 1]);
    if (cuts.size() > best.size()) best = std::move(cuts);
  }
  // Weights that are pending themselves are computed first, so that the first call is as the rest.
  if (!best.empty() && !after_update && after_weights && after_weights < best.front())
    best.insert(best.begin(), after_weights);
  return best;
}

Cuts CutChainedCalls(const Timeline& timeline, const std::vector<Factor>& factors, size_t least) {
  std::vector<size_t> size_before = {0};
  for (const auto& entry : timeline.entries)
    size_before.push_back(size_before.back() + entry.size());
  Cuts best;
  size_t inputs = 0, reused_inputs = 0;
  const Cuts starts = StartsOfBlocks(timeline, /*after_update=*/false);
  for (const Factor& factor : factors) {
    // A chain lies in one block. Otherwise the passes of an accumulation would make one.
    std::map<size_t, Cuts> chains;
    for (size_t i = 0; i < factor.users.size(); ++i) {
      const Place user = factor.users[i];
      Cuts& chain = chains[BlockOf(starts, user)];
      if (chain.empty() ||
          size_before[user] - size_before[factor.users[i - 1]] >= cut_limits.part_size)
        chain.push_back(user);
    }
    Cuts cuts;
    for (const auto& [block, chain] : chains) {
      if (chain.size() >= least) cuts.insert(cuts.end(), chain.begin(), chain.end());
    }
    bool is_input = factor.source == Timeline::kLeaf;
    inputs += is_input;
    reused_inputs += is_input && !cuts.empty();
    if (cuts.size() > best.size()) best = std::move(cuts);
  }
  // A model's layers may share a mask or a table, but not most of their weights.
  return 2 * reused_inputs >= inputs ? best : Cuts();
}

// A run of equal rounds.
struct Loop {
  Range range;
  Place period;
};

// The loop that has `place` in it, with the shortest round. `marks` tell equal nodes.
std::optional<Loop> LoopAround(const std::vector<uint64_t>& marks, Place place, Range within) {
  const Place longest = within.length() / cut_limits.loop_rounds;
  for (Place period = 1; period <= longest && place + period < within.end; ++period) {
    Place begin = place, end = place + period;
    while (end < within.end && marks[end] == marks[end - period]) ++end;
    if (end < place + 2 * period) continue;
    while (begin > within.begin && marks[begin - 1] == marks[begin - 1 + period]) --begin;
    if (size_t(end - begin) / period >= cut_limits.loop_rounds) return Loop{{begin, end}, period};
  }
  return std::nullopt;
}

void CutRounds(const Timeline& timeline, Range range, Cuts& cuts) {
  if (timeline.SizeOf(range) < cut_limits.loop_size) return;
  // Attributes are left out, since an offset or a random key may be one.
  std::vector<uint64_t> marks(range.length());
  for (Place place = range.begin; place < range.end; ++place) {
    uint32_t kind = timeline.entries[place].node->op().op;
    marks[place - range.begin] = Mix(kind, timeline.HashOfShapes(place));
  }
  Range rest = {0, Place(marks.size())};
  for (Place place = 0; place < rest.end;) {
    std::optional<Loop> loop = LoopAround(marks, place, rest);
    if (!loop) {
      place += std::max<Place>(cut_limits.loop_rounds / 2, 1);
      continue;
    }
    place = rest.begin = loop->range.end;
    Place begin = range.begin + loop->range.begin, end = range.begin + loop->range.end;
    if (timeline.SizeOf({begin, end}) < cut_limits.loop_size) continue;
    // A power of two of rounds, which leaves few different rests.
    Place length = loop->period;
    while (timeline.SizeOf({begin, begin + length}) < cut_limits.part_size &&
           begin + 2 * length <= end)
      length *= 2;
    for (Place cut = begin; cut <= end; cut += length) cuts.push_back(cut);
  }
}

std::vector<Range> Between(Cuts cuts, Range whole) {
  cuts.push_back(whole.end);
  std::sort(cuts.begin(), cuts.end());
  std::vector<Range> ranges;
  Place begin = whole.begin;
  for (Place cut : cuts) {
    while (begin < cut) {
      Place end = begin + std::min<size_t>(cut - begin, cut_limits.longest_part);
      ranges.push_back({std::exchange(begin, end), end});
    }
  }
  return ranges;
}

}  // namespace

Repetitions FindRepetitions(const Timeline& timeline, Repeats repeats) {
  const std::vector<Factor> factors = FactorsOf(timeline);
  Cuts cuts = CutIndependentCalls(timeline, factors, repeats.independent, /*after_update=*/false);
  if (cuts.empty()) {
    size_t least = std::max(repeats.independent, kCallsAfterUpdate);
    cuts = CutIndependentCalls(timeline, factors, least, /*after_update=*/true);
  }
  bool are_calls = !cuts.empty();
  if (repeats.finds_rounds) {
    for (Range range : Between(cuts, timeline.whole())) CutRounds(timeline, range, cuts);
  }
  if (cuts.empty()) {
    cuts = CutChainedCalls(timeline, factors, repeats.chained);
    are_calls = !cuts.empty();
  }
  return {Between(std::move(cuts), timeline.whole()), are_calls};
}

}  // namespace torch_xla_triton::tensors
