#include "model/checkpoint_files.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "core/text.h"
#include "model/json_file.h"
#include "nlohmann/json.hpp"

namespace ferry {
namespace {

namespace fs = std::filesystem;

using Files = std::vector<SafetensorsFileInfo>;

bool IsFolder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool IsIndex(absl::string_view name) { return absl::EndsWithIgnoreCase(name, ".index.json"); }

// So that rank-10 comes after rank-9.
bool ComesFirst(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

// Without hidden ones, such as macOS leaves in archives.
absl::StatusOr<std::vector<std::string>> NamesIn(const fs::path& folder, absl::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name[0] != '.' && absl::EndsWithIgnoreCase(name, suffix)) names.push_back(name);
  }
  if (error) {
    errno = error.value();
    return ErrnoError("cannot list " + Quote(folder.string()));
  }
  std::ranges::sort(names, ComesFirst);
  return names;
}

// In a hub cache: the snapshot of the main branch, or else the only one.
fs::path SnapshotIn(const fs::path& folder) {
  const auto snapshots = NamesIn(folder / "snapshots", "");
  if (!snapshots.ok() || !IsFolder(folder / "blobs")) return folder;
  const std::string main(
      absl::StripAsciiWhitespace(ReadSmallFile(folder / "refs/main").value_or("")));
  if (std::ranges::count(*snapshots, main) > 0) return folder / "snapshots" / main;
  return snapshots->size() == 1 ? folder / "snapshots" / snapshots->front() : folder;
}

absl::StatusOr<Files> InspectAll(const fs::path& folder, const std::vector<std::string>& names) {
  Files files;
  for (const std::string& name : names) {
    FERRY_ASSIGN_OR_RETURN(files.emplace_back(), InspectSafetensors(folder / name));
  }
  return files;
}

absl::StatusOr<Files> InspectIndex(const fs::path& path, absl::string_view bytes) {
  FERRY_ASSIGN_OR_RETURN(nlohmann::json index, ParseJsonObject(bytes));
  const nlohmann::json& weight_map = index["weight_map"];
  if (!weight_map.is_object() || weight_map.empty()) {
    return InvalidArgument("it has no weight_map; give a checkpoint's folder, or its index");
  }
  std::map<std::string, std::set<std::string>> promised;  // By file.
  for (const auto& [tensor, file] : weight_map.items()) {
    const fs::path name = file.is_string() ? file.get<std::string>() : "";
    if (name.empty() || name.is_absolute() || std::count(name.begin(), name.end(), "..") > 0) {
      return InvalidArgument("it gives %s no file within its folder; mend it", Quote(tensor));
    }
    promised[name].insert(tensor);
  }
  std::vector<std::string> names;
  for (const auto& [name, tensors] : promised) names.push_back(name);
  std::ranges::sort(names, ComesFirst);
  FERRY_ASSIGN_OR_RETURN(Files files, InspectAll(path.parent_path(), names));
  for (size_t i = 0; i < files.size(); ++i) {
    std::set<std::string>& missing = promised[names[i]];
    for (const StoredTensor& tensor : files[i].tensors) missing.erase(tensor.name);
    if (missing.empty()) continue;
    return InvalidArgument("it puts %s in %s, which lacks it; fetch both again",
                           Quote(*missing.begin()), Quote(names[i]));
  }
  return files;
}

absl::StatusOr<Files> InspectFile(const fs::path& path) {
  if (!absl::EndsWithIgnoreCase(path.string(), ".json")) return InspectAll("", {path});
  FERRY_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(path));
  absl::StatusOr<Files> files = InspectIndex(path, bytes);
  FERRY_RETURN_IF_ERROR(Annotate(files.status(), Quote(path.string())));
  return files;
}

}  // namespace

std::string FolderOf(const std::string& path) {
  if (IsFolder(path)) return SnapshotIn(path);
  return fs::path(path).has_parent_path() ? fs::path(path).parent_path() : ".";
}

std::string FindConfigFile(const std::string& path) {
  const bool is_checkpoint =
      IsFolder(path) || IsIndex(path) || absl::EndsWithIgnoreCase(path, ".safetensors");
  return is_checkpoint ? (fs::path(FolderOf(path)) / "config.json").string() : path;
}

absl::StatusOr<Files> InspectCheckpoint(const std::string& path) {
  if (!IsFolder(path)) return InspectFile(path);
  const fs::path folder = FolderOf(path);
  FERRY_ASSIGN_OR_RETURN(const auto names, NamesIn(folder, ".safetensors"));
  FERRY_ASSIGN_OR_RETURN(const auto indexes, NamesIn(folder, ".safetensors.index.json"));
  // As transformers chooses.
  for (const char* usual : {"model.safetensors", "model.safetensors.index.json"}) {
    if (std::ranges::count(names, usual) + std::ranges::count(indexes, usual) > 0) {
      return InspectFile(folder / usual);
    }
  }
  if (indexes.size() == 1) return InspectFile(folder / indexes[0]);
  if (!names.empty()) return InspectAll(folder, names);
  return absl::NotFoundError(Quote(folder.string()) +
                             " has no .safetensors file; give a checkpoint in that format");
}

absl::StatusOr<std::vector<std::string>> CompanionsOf(const std::string& path) {
  const fs::path folder = FolderOf(path);
  FERRY_ASSIGN_OR_RETURN(std::vector<std::string> names, NamesIn(folder, ""));
  std::erase_if(names, [&](const std::string& name) {
    constexpr std::array kStarts = {"added_tokens", "chat_template",  "generation_config",
                                    "merges",       "special_tokens", "tekken",
                                    "tokeniz",      "vocab"};
    const auto starts = [&](const char* start) { return name.starts_with(start); };
    return IsFolder(folder / name) ||
           !(std::ranges::any_of(kStarts, starts) || name.ends_with(".tiktoken"));
  });
  return names;
}

}  // namespace ferry
