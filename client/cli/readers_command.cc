#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "core/limits.h"
#include "core/text.h"
#include "core/wire.h"

namespace ferry::cli {

absl::Status RunReaders(const ConnectOptions& connect, const ReadersCommand& command, bool json) {
  FERRY_ASSIGN_OR_RETURN(const absl::Duration timeout, ParseTime(command.timeout));
  FERRY_ASSIGN_OR_RETURN(const Client client, Client::Connect(connect));
  if (command.waits) {
    FERRY_ASSIGN_OR_RETURN(const VersionContents newest,
                           client.Describe(command.model, {}, timeout));
    FERRY_RETURN_IF_ERROR(
        client.WaitForReaders(command.model, newest.info.serial(), command.count, timeout)
            .status());
  }
  FERRY_ASSIGN_OR_RETURN(const std::vector<v1::Reader> readers, client.Readers(command.model));
  if (json) {
    v1::ListReadersResponse all;
    all.mutable_readers()->Add(readers.begin(), readers.end());
    FERRY_ASSIGN_OR_RETURN(const std::string text, ToJson(all));
    absl::PrintF("%s\n", text);
    return absl::OkStatus();
  }
  absl::PrintF("%-16s %-24s %-16s %10s %17s %6s\n", "model", "reader", "node", "version", "serial",
               "lag");
  for (const v1::Reader& reader : readers) {
    absl::PrintF("%-16s %-24s %-16s %10d %17d %6d\n", Printable(reader.model(), kMaxNameBytes),
                 Printable(reader.name(), kMaxNameBytes), Printable(reader.node(), kMaxNameBytes),
                 reader.version(), reader.serial(), reader.lag());
  }
  return absl::OkStatus();
}

}  // namespace ferry::cli
