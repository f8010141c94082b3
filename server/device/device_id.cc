#include "server/device/device_id.h"

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "core/text.h"

namespace ferry::server {

absl::StatusOr<DeviceId> DeviceId::Parse(absl::string_view text) {
  if (text.empty() || text == "cpu") return DeviceId();
  absl::string_view rest = text;
  int index = 0;
  if (absl::ConsumePrefix(&rest, "cuda:") && absl::SimpleAtoi(rest, &index) && index >= 0) {
    return DeviceId{Kind::kCuda, index};
  }
  return InvalidArgument("%s is not a device; write cpu or cuda:N", Quote(text));
}

std::string DeviceId::ToString() const {
  return kind == Kind::kCpu ? "cpu" : absl::StrCat("cuda:", index);
}

}  // namespace ferry::server
