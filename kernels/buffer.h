// Working memory that grows to fit the largest step so far.
#pragma once

#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "formats.h"

namespace paceline {

template <class Value>
class Buffer {
 public:
  // At least `count` values, aligned to a cache line. Growing sets them all to zero.
  Value* reserve(size_t count) {
    if (count > count_) {
      Value* larger = static_cast<Value*>(::operator new(count * sizeof(Value), kAlignment));
      data_.reset(larger);
      std::memset(larger, 0, count * sizeof(Value));
      count_ = count;
    }
    return data();
  }

  Value* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(Value* data) const { ::operator delete(data, kAlignment); }
  };

  std::unique_ptr<Value, Free> data_;
  size_t count_ = 0;
};

// Rows of one length.
template <class Value>
class Rows {
 public:
  void reserve(size_t rows, size_t stride) {
    buffer_.reserve(rows * stride);
    stride_ = stride;
  }

  size_t stride() const { return stride_; }
  Value* operator[](size_t row) const { return buffer_.data() + row * stride_; }

  // Moves these rows, which must be in rising order, to the front.
  void keep(const std::vector<int>& rows) {
    for (size_t i = 0; i < rows.size(); ++i) {
      std::memmove((*this)[i], (*this)[rows[i]], stride_ * sizeof(Value));
    }
  }

 private:
  Buffer<Value> buffer_;
  size_t stride_ = 0;
};

}  // namespace paceline
