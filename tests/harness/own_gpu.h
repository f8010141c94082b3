// A trainer's own use of CUDA, straight on the driver. Any error ends the test.
#pragma once

#include <future>
#include <memory>

#include "core/array.h"
#include "tests/harness/bytes.h"

namespace ferry {

class OwnStream {
 public:
  explicit OwnStream(int gpu);
  OwnStream(const OwnStream&) = delete;
  ~OwnStream();

  // For ConnectOptions::current_stream.
  void* handle() const { return handle_; }

  // A dense array with these bytes, of which there must be some. It has no slack at either end.
  Array Upload(const Bytes& bytes, const Shape& shape, DType dtype) const;

  // These two are queued.
  void Fill(void* data, std::byte value, int64_t size) const;
  void Copy(void* to, const void* from, int64_t size) const;

  // These two wait for the stream.
  Bytes Read(const void* data, int64_t size) const;
  Bytes Read(const Array& dense) const { return Read(dense.data, dense.nbytes()); }

  // Later work waits for Release(), as if behind a long kernel.
  void Hold();
  void Release() { gate_.reset(); }

  bool IsIdle() const;

  // Runs `body` while the stream is captured into a graph.
  void Capture(const std::function<void()>& body) const;

 private:
  const int gpu_;
  void* handle_ = nullptr;
  std::unique_ptr<std::promise<void>> gate_;
};

}  // namespace ferry
