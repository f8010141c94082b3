#include "model/hub_cache.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "core/text.h"
#include "model/json_file.h"

namespace ferry {
namespace {

namespace fs = std::filesystem;

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
}

std::string Variable(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

// As huggingface_hub chooses.
fs::path CacheFolder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "/hub"},
      {"XDG_CACHE_HOME", "/huggingface/hub"}};
  for (const auto& [variable, below] : kPlaces) {
    const std::string value = Variable(variable);
    if (value.empty()) continue;
    return (value.starts_with("~/") ? Variable("HOME") + value.substr(1) : value) + below;
  }
  return Variable("HOME") + "/.cache/huggingface/hub";
}

bool IsHubName(const std::string& path) {
  const auto is_allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_./", c);
  };
  return !path.empty() && absl::ascii_isalnum(path.front()) && path.back() != '/' &&
         std::ranges::all_of(path, is_allowed) && std::ranges::count(path, '/') <= 1 &&
         !path.ends_with(".json") && !path.ends_with(".safetensors");
}

std::optional<std::string> SnapshotIn(const fs::path& folder) {
  const absl::StatusOr<std::string> main = ReadSmallText(folder / "refs/main");
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder / "snapshots", error);
       !error && entry != fs::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (main.ok() ? name == absl::StripAsciiWhitespace(*main) : name[0] != '.') {
      found.push_back(entry->path());
    }
  }
  if (found.size() != 1) return std::nullopt;
  return found[0];
}

}  // namespace

absl::StatusOr<std::string> ResolveHubPath(const std::string& path) {
  if (Exists(path) || !IsHubName(path)) {
    std::error_code absent;
    if (!fs::exists(path + "/snapshots", absent) || !fs::exists(path + "/blobs", absent)) {
      return path;
    }
    if (const std::optional<std::string> snapshot = SnapshotIn(path)) return *snapshot;
    return absl::NotFoundError(Quote(path) +
                               " has no snapshot of the main branch; give the folder of one");
  }
  const fs::path cache = CacheFolder();
  const fs::path folder = cache / ("models--" + absl::StrReplaceAll(path, {{"/", "--"}}));
  if (const std::optional<std::string> snapshot = SnapshotIn(folder)) return *snapshot;
  return absl::NotFoundError(absl::StrFormat(
      "%s is no file or folder, and the hub cache %s has no main branch of such a model; check "
      "the path, or download it with `hf download %s`",
      Quote(path), Quote(cache.string()), path));
}

}  // namespace ferry
