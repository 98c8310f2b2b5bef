#include "cache.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace paceline {
namespace {

constexpr size_t kPageBytes = 4096;

enum Kind { kFull, kSliding, kState, kKinds };

Kind kind_of(const MixerShape& shape) {
  const auto* attention = std::get_if<AttentionShape>(&shape);
  return !attention ? kState : attention->window == kNoWindow ? kFull : kSliding;
}

std::vector<size_t> item_bytes(const AttentionShape& shape, bool half) {
  const size_t value_bytes = half ? sizeof(int16_t) : sizeof(float);
  return std::vector<size_t>(shape.kv_layer ? 0 : shape.kv_heads,
                             2 * kWidth * round_up(shape.head_dim, kWidth) * value_bytes);
}

std::vector<size_t> item_bytes(const DeltaShape& shape, bool) {
  std::vector<size_t> items;
  for (int head = 0; head < shape.value_heads; ++head) {
    if (head % (shape.value_heads / shape.key_heads) == 0) {
      items.insert(items.end(), 2, tail_floats(shape.key_dim, shape.taps) * sizeof(float));
    }
    items.push_back(tail_floats(shape.value_dim, shape.taps) * sizeof(float));
    items.push_back(matrix_floats(shape) * sizeof(float));
  }
  return items;
}

std::vector<size_t> item_bytes(const ConvolutionShape& shape, bool) {
  std::vector<size_t> items;
  for (int left = shape.channels; left > 0; left -= kChannelsPerItem) {
    items.push_back(tail_floats(std::min(left, kChannelsPerItem), shape.taps) * sizeof(float));
  }
  return items;
}

// Puts each item in the first block that has space for it. Given the largest first, the small
// ones then fill what those leave over.
class FirstFit {
 public:
  explicit FirstFit(size_t block_bytes) : block_bytes_(block_bytes) {}

  Place place(size_t bytes) {
    size_t& part = first_with_space_[bytes];
    while (part < used_.size() && used_[part] + bytes > block_bytes_) ++part;
    if (part == used_.size()) used_.push_back(0);
    return {int(part), std::exchange(used_[part], used_[part] + bytes)};
  }

  int blocks() const { return used_.size(); }

 private:
  const size_t block_bytes_;
  std::vector<size_t> used_;                   // [block]: bytes
  std::map<size_t, size_t> first_with_space_;  // by an item's bytes
};

struct Item {
  size_t bytes;
  Place* place;
};

// Returns how many blocks they take.
int place_items(std::vector<Item> items, size_t block_bytes) {
  std::stable_sort(items.begin(), items.end(),
                   [](const Item& a, const Item& b) { return a.bytes > b.bytes; });
  FirstFit blocks(block_bytes);
  for (const Item& item : items) *item.place = blocks.place(item.bytes);
  return blocks.blocks();
}

}  // namespace

CacheLayout::CacheLayout(const std::vector<MixerShape>& layers, bool half) : places(layers.size()) {
  check_shapes(layers);
  std::vector<Item> items[kKinds];
  size_t total_bytes[kKinds] = {};
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const Kind kind = kind_of(layers[layer]);
    const auto sizes =
        std::visit([&](const auto& shape) { return item_bytes(shape, half); }, layers[layer]);
    places[layer].resize(sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) {
      items[kind].push_back({sizes[i], &places[layer][i]});
      total_bytes[kind] += sizes[i];
      block_bytes = std::max(block_bytes, sizes[i]);
    }
    if (kind == kSliding) {
      window_tokens = std::max(window_tokens, std::get<AttentionShape>(layers[layer]).window);
    }
  }
  full_attention = total_bytes[kFull] > 0;
  block_bytes = std::max(block_bytes, total_bytes[full_attention ? kFull : kSliding]);
  // With an odd number of pages, one head's blocks do not all compete for the same cache sets.
  block_bytes = ((block_bytes + kPageBytes - 1) / kPageBytes | 1) * kPageBytes;
  place_items(items[kFull], block_bytes);
  window_blocks = place_items(items[kSliding], block_bytes);
  state_blocks = place_items(items[kState], block_bytes);

  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const auto* attention = std::get_if<AttentionShape>(&layers[layer]);
    if (attention && attention->kv_layer) places[layer] = places[*attention->kv_layer];
  }
}

Cache::Cache(const std::vector<MixerShape>& layers, CacheMemory memory)
    : memory_(memory), layout_(layers, memory.half), blocks_(memory.bytes / layout_.block_bytes) {}

void Cache::begin_step(const Step& step) {
  size_t tokens = 0;
  for (const Row& row : step.rows) {
    require(row.start >= 0 && row.count > 0 && int64_t{row.start} + row.count < kNoWindow,
            "a row must compute at least one token, at a possible position");
    require(!layout_.full_attention || size_t(row.start + row.count) <= row.blocks.size() * kWidth,
            "a row has too few blocks for its tokens");
    check_blocks(row.blocks);
    if (layout_.window_blocks) check_window(row);
    if (layout_.state_blocks) check_recurrence(row);
    tokens += row.count;
  }
  require(tokens == step.tokens.size(), "the rows do not add up to the step's tokens");
  if (layout_.state_blocks) check_no_state_is_shared(step);
  for (const auto& [source, target] : step.copies) {
    require(size_t(source) < blocks_ && size_t(target) < blocks_,
            "a copy names a block outside the cache");
  }
  const size_t bytes = layout_.block_bytes;
  for (const auto& [source, target] : step.copies) {
    std::memmove(memory_.data + target * bytes, memory_.data + source * bytes, bytes);
  }
}

void Cache::check_blocks(const std::vector<int>& blocks) const {
  const auto exists = [&](int block) { return size_t(block) < blocks_; };
  require(std::all_of(blocks.begin(), blocks.end(), exists),
          "a row names a block outside the cache");
}

void Cache::check_window(const Row& row) const {
  require(row.window.has_value(), "a row needs a window, since the model has sliding layers");
  const auto& [start, blocks] = *row.window;
  require(start >= 0 && start % kWidth == 0, "a window must start at the start of a block");
  require(start <= first_visible(row.start, layout_.window_tokens),
          "a window does not reach back as far as its row can see");
  require(size_t(row.start + row.count - start) <= blocks.size() / layout_.window_blocks * kWidth,
          "a window has too few blocks for its tokens");
  check_blocks(blocks);
}

void Cache::check_recurrence(const Row& row) const {
  require(row.recurrence.has_value(), "a row needs a state, since the model has recurrent layers");
  const auto check_state = [&](const std::vector<int>& blocks) {
    require(blocks.size() == size_t(layout_.state_blocks),
            "a state has the wrong number of blocks");
    check_blocks(blocks);
  };
  if (row.start > 0) check_state(row.recurrence->source);
  int before = row.start;
  for (const auto& [tokens, blocks] : row.recurrence->targets) {
    require(before < tokens && tokens <= row.start + row.count,
            "a state's targets must be in order, and within their row");
    check_state(blocks);
    before = tokens;
  }
}

// Threads take rows and heads in any order, so a state that two of them share would be a race.
void Cache::check_no_state_is_shared(const Step& step) {
  written_.assign(blocks_, false);
  for (const Row& row : step.rows) {
    for (const auto& target : row.recurrence->targets) {
      for (const int block : target.second) {
        require(!written_[block], "a block is written as a state twice in one step");
        written_[block] = true;
      }
    }
  }
  for (const Row& row : step.rows) {
    const auto& [source, targets] = *row.recurrence;
    if (row.start == 0 || (!targets.empty() && targets.back().second == source)) continue;
    for (const int block : source) {
      require(!written_[block], "a state's source may be written only as its own last target");
    }
  }
}

BlockTable Cache::table(const Row& row, const AttentionShape& shape, int layer, int kv_head) const {
  if (shape.window == kNoWindow) return {row.blocks.data(), 0, 1};
  return {row.window->blocks.data() + layout_.places[layer][kv_head].part,
          row.window->start / kWidth, layout_.window_blocks};
}

CacheHead Cache::head(const AttentionShape& shape, int layer, int kv_head) const {
  return {memory_.data + layout_.places[layer][kv_head].offset, layout_.block_bytes, memory_.half,
          shape.head_dim, round_up(shape.head_dim, kWidth)};
}

float* Cache::state(const std::vector<int>& blocks, int layer, int item) const {
  const auto [part, offset] = layout_.places[layer][item];
  return reinterpret_cast<float*>(memory_.data + blocks[part] * layout_.block_bytes + offset);
}

}  // namespace paceline
