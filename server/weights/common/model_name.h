#pragma once

#include <compare>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/text.h"

namespace ferry::server {

struct ModelName {
  // From any message with `namespace` and `model` fields.
  template <typename Message>
  static ModelName Of(const Message& message) {
    return {message.namespace_(), message.model()};
  }

  template <typename Message>
  Message& WriteTo(Message& message) const {
    message.set_namespace_(name_space);
    message.set_model(model);
    return message;
  }

  auto operator<=>(const ModelName&) const = default;

  std::string ToString() const {
    return "model " + Quote(model) + (name_space.empty() ? "" : " in " + Quote(name_space));
  }

  std::string ToString(int64_t version) const {
    return absl::StrCat("version ", version, " of ", ToString());
  }

  std::string name_space;
  std::string model;
};

}  // namespace ferry::server
