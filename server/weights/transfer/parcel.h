// The two ends of a parcel. Each object is one thread's, and holds all the staging memory that the
// thread needs: three parcels' worth.
#pragma once

#include <cstddef>
#include <memory>

#include "server/runtime/waiting.h"
#include "server/weights/common/source.h"
#include "server/weights/spec/source_plan.h"

namespace ferry::server {

// A read request's scales, for the version and for the base of its deltas.
struct Scales {
  // It goes into each parcel's checksum, so that both ends are known to have meant the same.
  uint64_t SeedWith(absl::string_view serialized_request) const;

  absl::Span<const float> own;
  absl::Span<const float> base;
};

class Packer {
 public:
  // The read request and the scales must outlive this. Requires a read request that passed
  // CheckWithin().
  Packer(const ReadRequest& read_request, CurrentSources sources, Scales scales);

  // Raises those of `magnitudes` that are the parcel's.
  void Measure(const ReadRequest::Parcel& parcel, float* magnitudes);

  // Verifies the sources, and returns the parcel's bytes. They last until the next call.
  absl::StatusOr<absl::Span<const std::byte>> Pack(const ReadRequest::Parcel& parcel);

  // The same as a message for the wire: with a checksum, and as a delta if that pays.
  absl::StatusOr<absl::Span<const std::byte>> Encode(const ReadRequest::Parcel& parcel,
                                                     uint64_t seed, bool may_be_delta);

 private:
  std::byte* Dense(const Tile& tile, const std::byte* source);
  absl::StatusOr<absl::Span<const std::byte>> Pack(const ReadRequest::Parcel& parcel,
                                                   const Sources& sources);
  void Gather(const ReadRequest::Parcel& parcel, const Sources& sources, bool of_base,
              std::byte* out);
  bool MayBeSparse(const ReadRequest::Parcel& parcel, const Sources& sources) const;

  const ReadRequest& read_request_;
  const CurrentSources sources_;
  const Scales scales_;
  const std::unique_ptr<std::byte[]> message_, base_, scratch_;
};

// The largest finite magnitude in each of the read request's blocks, found by a few threads.
absl::StatusOr<std::vector<float>> MeasureBlocks(const ReadRequest& read_request,
                                                 const CurrentSources& sources,
                                                 BlockingPool& threads, int thread_count,
                                                 const std::stop_token& stop);

class Unpacker {
 public:
  // `base` is an earlier version's copy of the same resolved spec, or null.
  Unpacker(const SourcePlan& source_plan, std::byte* copy, const std::byte* base, StoreHint hint);

  // Room for any message.
  absl::Span<std::byte> inbox() const;

  // Lands the message in the inbox, and returns its size. After DataLoss it has written nothing.
  absl::StatusOr<int64_t> Decode(const ReadRequest::Parcel& parcel, uint64_t seed);

  // Lands what Packer::Pack() has returned.
  void Unpack(const ReadRequest::Parcel& parcel, const std::byte* bytes);

 private:
  void GatherBase(const ReadRequest::Parcel& parcel);

  const SourcePlan& source_plan_;
  std::byte* const copy_;
  const std::byte* const base_copy_;
  const StoreHint hint_;
  const std::unique_ptr<std::byte[]> message_, base_, scratch_;
};

}  // namespace ferry::server
