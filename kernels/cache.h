// Where each layer keeps what it remembers of a sequence. All kinds of memory are cut into blocks
// of one size, so that the scheduler can lend them from one pool. See `CacheLayout` in records.py.
#pragma once

#include "model.h"

namespace paceline {

// The memory of all the blocks.
struct CacheMemory {
  std::byte* data;
  size_t bytes;
  bool half;  // whether keys and values have 16 bits. Recurrent state is always float32
};

// An item is what a kernel reads as one run of bytes, so it cannot straddle two blocks.
struct Place {
  int part;       // which of the blocks of its kind
  size_t offset;  // bytes into that block
};

// A short convolution's state is cut into items of this many channels.
constexpr int kChannelsPerItem = 128;

constexpr size_t tail_floats(int channels, int taps) {
  return size_t(round_up(channels, kWidth)) * (taps - 1);
}

constexpr size_t matrix_floats(const DeltaShape& shape) {
  return size_t(round_up(shape.value_dim, kWidth)) * shape.key_dim;
}

// A block holds 16 positions of every layer with full attention: [layer][head][keys, values]. So a
// block that is never used is never touched, and a copy of one is a single run of bytes. The same
// 16 positions of the sliding layers fill `window_blocks`, and the recurrent state `state_blocks`.
struct CacheLayout {
  CacheLayout(const std::vector<MixerShape>& layers, bool half);

  size_t block_bytes = 0;
  bool full_attention = false;
  int window_tokens = 0, window_blocks = 0, state_blocks = 0;

  // [layer][item]. The items of attention are its KV heads. Those of the delta rule are, for each
  // key head, its query's tail and its key's, and then the tail and the matrix of each of its value
  // heads. A tail is a convolution's last inputs.
  std::vector<std::vector<Place>> places;
};

class Cache {
 public:
  Cache(const std::vector<MixerShape>& layers, CacheMemory memory);

  // Checks the step's blocks, and makes its block copies.
  void begin_step(const Step& step);

  BlockTable table(const Row& row, const AttentionShape& shape, int layer, int kv_head) const;
  CacheHead head(const AttentionShape& shape, int layer, int kv_head) const;
  float* state(const std::vector<int>& blocks, int layer, int item) const;

 private:
  void check_blocks(const std::vector<int>& blocks) const;
  void check_window(const Row& row) const;
  void check_recurrence(const Row& row) const;
  void check_no_state_is_shared(const Step& step);

  const CacheMemory memory_;
  const CacheLayout layout_;
  const size_t blocks_;
  std::vector<bool> written_;  // [block]
};

}  // namespace paceline
