#include "model/checkpoint_files.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "core/name_patterns.h"
#include "core/text.h"
#include "model/hub_cache.h"
#include "model/json_file.h"
#include "model/names.h"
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

// Skips hidden files, such as macOS leaves in archives.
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

absl::StatusOr<Files> InspectAll(const fs::path& folder, const std::vector<std::string>& names) {
  Files files;
  for (const std::string& name : names) {
    FERRY_ASSIGN_OR_RETURN(files.emplace_back(), InspectSafetensors(folder / name));
  }
  return files;
}

absl::Status TwoCheckpoints(const fs::path& folder, const std::string& one,
                            const std::string& other) {
  return InvalidArgument(
      "%s has both %s and %s, which are not of one checkpoint; move one away, or give the path of "
      "the file or index to read",
      Quote(folder.string()), Quote(one), Quote(other));
}

// The index must list every file in `beside`.
absl::StatusOr<Files> InspectIndex(const fs::path& path, absl::string_view bytes,
                                   const std::vector<std::string>& beside) {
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
    promised[name.lexically_normal()].insert(tensor);
  }
  for (const std::string& name : beside) {
    if (promised.contains(name)) continue;
    return InvalidArgument(
        "it does not list %s, which lies beside it; move one away, or give the path of the one to "
        "read",
        Quote(name));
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

absl::StatusOr<Files> InspectFile(const fs::path& path,
                                  const std::vector<std::string>& beside = {}) {
  if (!absl::EndsWithIgnoreCase(path.string(), ".json")) return InspectAll("", {path});
  FERRY_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(path));
  absl::StatusOr<Files> files = InspectIndex(path, bytes, beside);
  FERRY_RETURN_IF_ERROR(Annotate(files.status(), Quote(path.string())));
  return files;
}

// For "model-00001-of-00003.safetensors", 3. Otherwise 0.
size_t CountInName(const std::string& name) {
  const std::string stem = fs::path(name).stem();
  const size_t at = stem.rfind("-of-");
  size_t count = 0;
  return at != std::string::npos && absl::SimpleAtoi(stem.substr(at + 4), &count) ? count : 0;
}

// Without an index, only names show that files belong together, so a numbered series must be alone
// in its folder. Files whose metadata gives their rank may have any names.
absl::Status CheckOneSeries(const fs::path& folder, const std::vector<std::string>& names,
                            const Files& files) {
  const auto series_of = [](const std::string& name) {
    return std::pair(WithoutNumbers(name), CountInName(name));
  };
  std::map<std::pair<std::string, size_t>, int> sizes;
  for (const std::string& name : names) ++sizes[series_of(name)];
  const auto member = std::ranges::find_if(names, [&](const std::string& name) {
    return name == "model.safetensors" || CountInName(name) > 0 || sizes[series_of(name)] > 1;
  });
  if (member == names.end()) return absl::OkStatus();
  const bool say_ranks =
      std::ranges::all_of(files, [](const auto& file) { return file.metadata.contains(kRankKey); });
  for (const std::string& name : names) {
    if (series_of(name) == series_of(*member) || (say_ranks && CountInName(name) == 0)) continue;
    return TwoCheckpoints(folder, *member, name);
  }
  const size_t count = CountInName(*member);
  if (say_ranks || count == 0 || count == names.size()) return absl::OkStatus();
  return InvalidArgument("%s has %d .safetensors files, and the name %s calls for %d; check them",
                         Quote(folder.string()), names.size(), Quote(*member), count);
}

absl::StatusOr<Files> InspectFolder(const fs::path& folder) {
  FERRY_ASSIGN_OR_RETURN(auto names, NamesIn(folder, ".safetensors"));
  FERRY_ASSIGN_OR_RETURN(auto indexes, NamesIn(folder, ".safetensors.index.json"));
  // Mistral publishes its own format beside that of transformers.
  const auto is_mistrals = [](const std::string& name) { return name.starts_with("consolidated"); };
  if (std::ranges::any_of(names, [](const auto& name) { return name.starts_with("model"); })) {
    std::erase_if(names, is_mistrals);
    std::erase_if(indexes, is_mistrals);
  }
  if (indexes.size() > 1) return TwoCheckpoints(folder, indexes[0], indexes[1]);
  if (indexes.size() == 1) return InspectFile(folder / indexes[0], names);
  if (names.empty()) {
    return absl::NotFoundError(Quote(folder.string()) +
                               " has no .safetensors file; give a checkpoint in that format");
  }
  FERRY_ASSIGN_OR_RETURN(Files files, InspectAll(folder, names));
  FERRY_RETURN_IF_ERROR(CheckOneSeries(folder, names, files));
  return files;
}

bool IsCompanion(const std::string& name) {
  constexpr std::array kPatterns = {"added_tokens*", "chat_template*",  "generation_config*",
                                    "merges*",       "special_tokens*", "tekken*",
                                    "tokeniz*",      "vocab*",          "*processor_config.json",
                                    "*.jinja",       "*.model",         "*.py",
                                    "*.tiktoken",    "LICENSE*",        "NOTICE*",
                                    "README*"};
  return std::ranges::any_of(kPatterns,
                             [&](const char* pattern) { return MatchesPattern(pattern, name); });
}

}  // namespace

absl::StatusOr<std::string> FolderOf(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const fs::path found, ResolveHubPath(path));
  if (IsFolder(found)) return found.string();
  return found.has_parent_path() ? found.parent_path().string() : ".";
}

absl::StatusOr<std::string> FindConfigFile(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string found, ResolveHubPath(path));
  if (!IsFolder(found) && !IsIndex(found) && !absl::EndsWithIgnoreCase(found, ".safetensors")) {
    return found;
  }
  FERRY_ASSIGN_OR_RETURN(const fs::path folder, FolderOf(found));
  return (folder / "config.json").string();
}

absl::StatusOr<Files> InspectCheckpoint(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string found, ResolveHubPath(path));
  return IsFolder(found) ? InspectFolder(found) : InspectFile(found);
}

absl::StatusOr<SideFiles> SideFiles::In(const std::string& folder, const Files& weights) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesIn(folder, ""));
  std::set<std::string> known = {"config.json", "model.safetensors.index.json"};
  for (const SafetensorsFileInfo& file : weights) known.insert(fs::path(file.path).filename());
  SideFiles side;
  for (const std::string& name : names) {
    if (known.contains(name)) continue;
    if (name == "additional_chat_templates" && IsFolder(fs::path(folder) / name)) {
      FERRY_ASSIGN_OR_RETURN(const auto templates, NamesIn(fs::path(folder) / name, ".jinja"));
      for (const std::string& one : templates) side.companions.push_back(name + "/" + one);
      continue;
    }
    // Beside a whole model, an adapter's config would have transformers look for the adapter.
    const bool is_of_adapter =
        name == "adapter_config.json" && known.contains("adapter_model.safetensors");
    const bool belongs = (IsCompanion(name) || is_of_adapter) && !IsFolder(fs::path(folder) / name);
    (belongs ? side.companions : side.others).push_back(name);
  }
  return side;
}

}  // namespace ferry
