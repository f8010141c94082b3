// Packs and unpacks parcels. Each object belongs to one thread, and holds all the staging memory
// that the thread needs: at most three parcels' worth.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "proto/peer_weights.pb.h"
#include "server/runtime/waiting.h"
#include "server/weights/common/source.h"
#include "server/weights/spec/source_plan.h"

namespace ferry::server {

// A read request's scales, for the version and for the base of its deltas.
struct Scales {
  absl::Span<const float> own;
  absl::Span<const float> base;
};

// A parcel on the wire is a *message*, and if its tile goes in place, a *body* after that. The
// message has a header, and then the packed tiles or a delta, if either. With a delta, the body is
// empty.
struct Encoding {
  static Encoding Of(const v1::SessionRequest::Pull& pull);

  // Seeds each parcel's checksum, so that the checksum fails if the ends disagree on the request.
  uint64_t seed = 0;
  bool may_be_delta = false;
  bool may_go_in_place = false;
};

class Packer {
 public:
  // The read request and the scales must outlive this. Requires a read request that passed
  // CheckWithin().
  Packer(const ReadRequest& read_request, CurrentSources sources, Scales scales);

  // Raises each of the parcel's blocks in `magnitudes` to the largest magnitude found in it.
  void Measure(const ReadRequest::Parcel& parcel, float* magnitudes);

  // Within one node: copies each tile straight to its destination in `copy`. Sealed shards are
  // verified only if the bytes may leave the node.
  absl::Status CopyTo(const ReadRequest::Parcel& parcel,
                      absl::Span<const TileDestination> destinations, std::byte* copy,
                      StoreHint hint, bool may_leave_node);

  struct Encoded {
    absl::Span<const std::byte> message;
    // May point into the shard, without holding it: a frozen reader must not block the trainer. If
    // the trainer overwrites the bytes meanwhile, the checksum fails and the reader asks again.
    std::optional<absl::Span<const std::byte>> body;
    std::shared_ptr<const void> mapping;
  };
  // The result's bytes are valid until the next call.
  absl::StatusOr<Encoded> Encode(const ReadRequest::Parcel& parcel, const Encoding& encoding);

 private:
  std::byte* Dense(const Tile& tile, const std::byte* source);
  void PackOne(const Tile& tile, const std::byte* source, absl::Span<const float> scales,
               std::byte* out);
  const std::byte* Gather(const ReadRequest::Parcel& parcel, const Sources& sources, bool of_base,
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
  // `base` has another version's bytes in the same places, or is null. It may be `copy` itself.
  Unpacker(const SourcePlan& source_plan, std::byte* copy, const std::byte* base, StoreHint hint);

  // Where to receive any message, and the parcel's body if it has one.
  absl::Span<std::byte> inbox() const;
  std::optional<absl::Span<std::byte>> BodyOf(const ReadRequest::Parcel& parcel,
                                              const Encoding& encoding) const;

  struct Decoded {
    int64_t received_bytes = 0;
    // A delta or a body has failed its checksum. Ask for the parcel again, with neither.
    bool must_resend = false;
  };
  // Checks what has been received, and puts it in its place. DataLoss if a packed parcel is wrong.
  absl::StatusOr<Decoded> Decode(const ReadRequest::Parcel& parcel, const Encoding& encoding);

 private:
  void GatherBase(const ReadRequest::Parcel& parcel);

  const SourcePlan& source_plan_;
  std::byte* const copy_;
  const std::byte* const base_copy_;
  const StoreHint hint_;
  const std::unique_ptr<std::byte[]> message_, base_;
};

}  // namespace ferry::server
