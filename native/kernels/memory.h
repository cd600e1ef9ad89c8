// Aligned memory.
#pragma once

#include <memory>

#include "kernels/microkernels.h"

namespace onnxseq {

constexpr Size round_up(Size size, Size multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Zero-initialised numbers that start on a cache line.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Size size) : data_(new (kAlignment) T[size]()), size_(size) {}
  // For a caller that writes them all before it reads any.
  static Buffer unset(Size size) {
    Buffer buffer;
    buffer.data_.reset(new (kAlignment) T[size]), buffer.size_ = size;
    return buffer;
  }
  T* data() { return data_.get(); }
  const T* data() const { return data_.get(); }
  Size size() const { return size_; }

  // At least `size` numbers, of stale content.
  T* reserve(Size size) {
    if (size_ < size) *this = Buffer(size);
    return data();
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(T* data) const { ::operator delete[](data, kAlignment); }
  };
  std::unique_ptr<T[], Free> data_;
  Size size_ = 0;
};

// At least `size` floats of stale content that belong to the calling thread, until its next call.
// They are kept between runs, since fresh pages cost more than a small batch does.
inline float* thread_scratch(Size size) {
  thread_local Buffer<float> scratch;
  return scratch.reserve(size);
}

}  // namespace onnxseq
