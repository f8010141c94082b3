#include "server/weights/store/spill.h"

#include "core/os/file.h"

namespace ferry::server {

absl::StatusOr<std::shared_ptr<HeldShard>> Spill(const HeldShard& shard, const std::string& folder,
                                                 Budget& budget, const std::stop_token& stop) {
  struct Mapped {
    Budget::Charge charge;
    std::shared_ptr<const std::byte> bytes;
    Storage storage;
  };
  FERRY_RETURN_IF_ERROR(shard.ready.Await(stop));
  const auto mapped = std::make_shared<Mapped>();
  const int64_t size = mapped->storage.size = shard.storage->size;
  if (size > 0) {
    FERRY_ASSIGN_OR_RETURN(mapped->charge, budget.Reserve(size));
    FERRY_ASSIGN_OR_RETURN(const File file, File::Temporary(folder));
    FERRY_RETURN_IF_ERROR(file.Write(0, shard.storage->data, size));
    FERRY_ASSIGN_OR_RETURN(mapped->bytes, file.Map(0, size, /*populate=*/false));
    mapped->storage.data = const_cast<std::byte*>(mapped->bytes.get());
  }
  return std::make_shared<HeldShard>(
      HeldShard{shard.layout, {mapped, &mapped->storage}, shard.checksums, shard.ready});
}

}  // namespace ferry::server
