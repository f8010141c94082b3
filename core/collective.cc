#include "core/collective.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry {

absl::string_view NameOf(Collective::Kind kind) {
  static constexpr auto kNames = std::to_array<absl::string_view>(
      {"barrier", "all_gather", "all_gather_shared", "all_reduce", "all_to_all", "broadcast",
       "gather", "reduce", "reduce_scatter", "scatter"});
  return kNames[static_cast<int>(kind)];
}

absl::string_view NameOf(Backend backend) {
  return backend == Backend::kGloo ? "gloo" : backend == Backend::kNccl ? "nccl" : "flagcx";
}

bool Collective::has_root() const {
  return kind == Kind::kBroadcast || kind == Kind::kGather || kind == Kind::kReduce ||
         kind == Kind::kScatter;
}

bool Collective::reduces() const {
  return kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter;
}

std::string Collective::ToString() const {
  if (kind == Kind::kBarrier) return "barrier()";
  std::string text = absl::StrCat(NameOf(kind), "(", NameOf(dtype));
  if (!is_uneven()) {
    text += FormatShape(shape);
  } else if (kind != Kind::kAllToAll) {  // An all-to-all's counts rightly differ by rank.
    const std::vector<int64_t>& counts = kind == Kind::kAllGather ? receive_counts : send_counts;
    absl::StrAppend(&text, ", lengths=", Printable(FormatShape(counts), 100));
  }
  if (has_root()) absl::StrAppend(&text, ", root=", root);
  if (reduces()) absl::StrAppend(&text, ", op=", NameOf(reduction));
  return absl::StrCat(
      text, ")", backend == Backend::kGloo ? "" : absl::StrCat(" on a GPU by ", NameOf(backend)));
}

}  // namespace ferry
