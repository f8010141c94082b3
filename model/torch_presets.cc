// The layouts that keep transformers' own tensors.
#include "model/degrees.h"
#include "model/preset.h"

namespace ferry {

absl::StatusOr<Preset> HfPreset(const Model& model, const LayoutSpec&) {
  const auto fill = [&model](int, RankBuilder& builder) {
    for (const Parameter& parameter : model.parameters) {
      if (parameter.role == Role::kHead && model.config.tied) continue;
      const Naming& naming = model.config.family->in_checkpoints;
      if (naming.contains(parameter.role)) {
        builder.Append(naming.at(parameter.role), parameter.layer, parameter,
                       Slice::Whole(parameter));
      } else if (parameter.first_row == 0) {
        builder.AddBox(parameter.tensor, Box::Whole(model.tensors[parameter.tensor].shape));
      }
    }
  };
  return Preset{.fill = fill, .keeps_modules = true};
}

// transformers' tensor-parallel plan, which leaves experts whole, and then fully_shard.
absl::StatusOr<Preset> Fsdp2Preset(const Model& model, const LayoutSpec& spec) {
  const ModelConfig& config = model.config;
  const int dp = spec.Get("dp");
  const int tp = spec.Get("tp");
  FERRY_RETURN_IF_ERROR(CheckDegree("tp", tp, config.heads, [&](int64_t degree) {
    return FirstReason({degree == 1 || config.family->has_tp_plan
                            ? ""
                            : "needs a tensor-parallel plan, which transformers lacks for " +
                                  config.family->model_type,
                        UnlessDivides(degree, config.kv_heads, "KV heads"),
                        UnlessDivides(degree, config.intermediate, "features of an MLP")});
  }));
  const auto fill = [&model, dp, tp](int rank, RankBuilder& builder) {
    for (const Parameter& parameter : model.parameters) {
      if (parameter.first_row > 0 || (parameter.role == Role::kHead && model.config.tied)) continue;
      Box box = Box::Whole(model.tensors[parameter.tensor].shape);
      if (parameter.split != Split::kNone && parameter.experts == 0) {
        const int axis = parameter.split == Split::kColumns ? 1 : 0;
        box.Narrow(axis, Chunk(box.shape[axis], tp, rank % tp));
      }
      builder.AddBox(parameter.tensor, box.Narrow(0, Chunk(box.shape[0], dp, rank / tp)));
    }
  };
  const auto cut = [&model, dp, tp](int rank, int tensor, RankBuilder& builder) {
    Box box = Box::Whole(model.tensors[tensor].shape);
    builder.AddBox(tensor, box.Narrow(0, Chunk(box.shape[0], dp, rank / tp)));
  };
  return Preset{int64_t{dp} * tp, fill, /*keeps_modules=*/tp == 1, cut};
}

// Each buffer is a parameter's ds_tensor.
absl::StatusOr<Preset> Zero3Preset(const Model& model, const LayoutSpec& spec) {
  const int dp = spec.Get("dp");
  const auto cut = [&model, dp](int rank, int tensor, RankBuilder& builder) {
    const int64_t count = ElementCount(model.tensors[tensor].shape);
    builder.AddFlat(tensor, Chunk(count, dp, rank), DivideUp(count, dp));
  };
  const auto fill = [&model, cut](int rank, RankBuilder& builder) {
    for (int tensor = 0; tensor < model.first_extra; ++tensor) cut(rank, tensor, builder);
  };
  return Preset{dp, fill, /*keeps_modules=*/true, cut};
}

}  // namespace ferry
