#include "server/weights/catalog/reader_table.h"

#include <algorithm>

namespace ferry::server {

void ReaderTable::Set(const v1::Member& member, const v1::ClientReader& state) {
  const ModelName name = ModelName::Of(state.reader());
  const Key key = {IdOf(member), ClientId{state.client_id()}, state.reader().name()};
  Remove(name, key);
  if (state.reader().serial() == 0) return;
  Model& model = models_[name];
  (model.readers[key] = state.reader()).set_node(member.name());
  ++model.counts_by_serial_and_label[{state.reader().serial(), state.reader().version()}];
}

void ReaderTable::Remove(const ModelName& name, const Key& key) {
  const auto model = models_.find(name);
  if (model == models_.end()) return;
  auto& [readers, counts] = model->second;
  if (const auto removed = readers.extract(key)) {
    const std::pair version(removed.mapped().serial(), removed.mapped().version());
    if (--counts.at(version) == 0) counts.erase(version);
  }
  if (readers.empty()) models_.erase(model);
}

std::set<ModelName> ReaderTable::RemoveAllOf(MemberId member_id) {
  std::vector<std::pair<ModelName, Key>> own;
  for (const auto& [name, model] : models_) {
    for (auto next = model.readers.lower_bound({member_id, {}, {}});
         next != model.readers.end() && std::get<MemberId>(next->first) == member_id; ++next) {
      own.emplace_back(name, next->first);
    }
  }
  std::set<ModelName> names;
  for (const auto& [name, key] : own) {
    Remove(name, key);
    names.insert(name);
  }
  return names;
}

bool ReaderTable::HasEnough(const ModelName& name, uint64_t serial, int count,
                            const DropLog& drops) const {
  const auto model = models_.find(name);
  if (model == models_.end()) return false;
  const auto& [readers, counts] = model->second;
  int64_t reached = 0;
  for (auto next = counts.lower_bound({serial, INT64_MIN}); next != counts.end(); ++next) {
    const auto [applied, label] = next->first;
    if (!drops.Covers(name, label, applied)) reached += next->second;
  }
  return reached >= (count > 0 ? count : std::ssize(readers));
}

std::vector<v1::Reader> ReaderTable::List(const ModelName& name) const {
  std::vector<v1::Reader> listed;
  for (auto model = models_.lower_bound(name); model != models_.end(); ++model) {
    const ModelName& own = model->first;
    if (own.name_space != name.name_space || (!name.model.empty() && own != name)) break;
    for (const auto& [key, reader] : model->second.readers) listed.push_back(reader);
  }
  std::ranges::stable_sort(listed, {}, [](const v1::Reader& reader) {
    return std::tie(reader.model(), reader.name(), reader.node());
  });
  return listed;
}

}  // namespace ferry::server
