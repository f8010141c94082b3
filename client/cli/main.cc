#include <climits>
#include <cstdio>
#include <functional>
#include <map>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/demo/demo_trainer.h"
#include "core/os/secret.h"
#include "core/os/token_keys.h"
#include "core/text.h"
#include "core/version.h"

namespace ferry::cli {
namespace {

constexpr char kExamples[] = R"(Examples:
  ferry --address node0:7070 --token_file token status
  ferry doctor
  ferry trace -o trace.json
  ferry plan reshape --from pp=2,tp=2,dp=2 --to pp=1,tp=2,dp=1
  ferry plan transfer config.json --from fsdp2:dp=8 --to vllm:tp=4
  ferry reshard checkpoint/ shards/ --from hf --to vllm:tp=2
  ferry publish policy checkpoint/ && ferry export policy shards/ --to vllm:tp=2
  ferry tag policy best --version 7 && ferry rollback policy --tag best && ferry readers policy
  ferry demo model.safetensors
  ferry --address node0:7070 --token_file token bench all_reduce --ranks_per_node 8 --size 1G

With no address, commands ask this user's daemon, which publish starts if need be. plan reshape and
bench start one of their own, as doctor does if none runs. plan transfer and reshard need none.)";

constexpr char kLayouts[] =
    R"(A layout is one of these. A degree that is left out is 1, except that Megatron's
etp is its tp, and its dp the least that has room for its experts.
  hf
  fsdp2:dp=N,tp=N
  zero3:dp=N
  megatron:tp=N,pp=N,ep=N,dp=N    also etp=N, vocab_multiple=N and layers=N+N+...
  vllm:tp=N,pp=N,ep=N             also layers=N+N+...
  FILE.json                       any model's, from Layout.save or python -m tensorferry.vllm layout)";

constexpr char kCheckpoint[] = "A folder, a .safetensors file, an index, or a cached hub name";

using Actions = std::map<const CLI::App*, std::function<absl::Status()>>;

ConnectOptions OnlyLooking(ConnectOptions connect) {
  connect.even_if_draining = true;
  return connect;
}

// CLI11 says only that a subcommand is required.
absl::Status ExplainParseError(const CLI::App& app, const CLI::Error& error) {
  const CLI::App* last = &app;
  while (!last->get_subcommands().empty()) last = last->get_subcommands().back();
  std::vector<std::string> names;
  for (const CLI::App* command : last->get_subcommands({})) names.push_back(command->get_name());
  if (names.empty() || dynamic_cast<const CLI::RequiredError*>(&error) == nullptr) {
    return InvalidArgument("%s; see ferry --help", Printable(error.what(), 512));
  }
  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  return InvalidArgument(
      "%s; write one of %s, or see ferry --help",
      unknown.empty() ? "a subcommand is missing" : Quote(unknown[0]) + " is no subcommand",
      absl::StrJoin(names, ", "));
}

absl::Status PrintAuthority(const std::string& token_file) {
  if (token_file.empty()) {
    return InvalidArgument("ca needs the cluster's token; give --token_file or FERRY_TOKEN_FILE");
  }
  FERRY_ASSIGN_OR_RETURN(const std::string token, ReadTokenFile(token_file));
  FERRY_ASSIGN_OR_RETURN(const std::string certificate, AuthorityOfToken(token));
  absl::PrintF("%s", certificate);
  return absl::OkStatus();
}

void AddOperatorCommands(CLI::App& app, const ConnectOptions& connect, bool& json,
                         Actions& actions) {
  const auto local = std::make_shared<bool>();
  CLI::App* status = app.add_subcommand("status", "Show the cluster, and who waits for whom");
  status->add_flag("--local", *local, "Ask no other daemon but the coordinator");
  status->add_flag("--json", json, "Print JSON");
  actions[status] = [&, local] { return RunStatus(OnlyLooking(connect), !*local, json); };

  const auto path = std::make_shared<std::string>("ferry-trace.json");
  CLI::App* trace =
      app.add_subcommand("trace", "Merge all daemons' recent ops into a Perfetto timeline");
  trace->add_option("-o,--output", *path, "A file, or - for standard output")
      ->capture_default_str();
  actions[trace] = [&, path] { return RunTrace(OnlyLooking(connect), *path); };

  CLI::App* doctor =
      app.add_subcommand("doctor", "Examine GPUs, sockets, limits and the way to each peer");
  doctor->add_flag("--json", json, "Print JSON");
  actions[doctor] = [&] { return RunDoctor(OnlyLooking(connect), json); };

  const auto alive = std::make_shared<bool>();
  CLI::App* health = app.add_subcommand("health", "Exit with 0 if the daemon takes new clients");
  health->add_flag("--alive", *alive, "Or if it answers that it is full, or draining");
  actions[health] = [&, alive] {
    const absl::Status outcome = Client::Connect(*alive ? OnlyLooking(connect) : connect).status();
    return *alive && absl::IsResourceExhausted(outcome) ? absl::OkStatus() : outcome;
  };
}

void AddVersionOptions(CLI::App& command, VersionRef& version, const std::string& help) {
  CLI::Option* label = command.add_option("--version", version.label, help);
  command.add_option("--tag", version.tag, "The version that has this tag")
      ->check([](const std::string& tag) { return tag.empty() ? "it is empty" : ""; })
      ->excludes(label);
}

void AddVersionCommands(CLI::App& app, const ConnectOptions& connect, bool& json,
                        Actions& actions) {
  const auto model = std::make_shared<std::string>();
  const auto name = std::make_shared<std::string>();
  const auto version = std::make_shared<VersionRef>();
  CLI::App* tag = app.add_subcommand("tag", "Name a version, and keep it while newer ones come");
  tag->add_option("model", *model)->required();
  tag->add_option("name", *name, "It moves here from any other version")->required();
  AddVersionOptions(*tag, *version, "Default: the newest");
  tag->add_flag("--json", json, "Print JSON");
  actions[tag] = [&, model, name, version] {
    return RunTag(connect, *model, *name, *version, json);
  };

  CLI::App* untag =
      app.add_subcommand("untag", "Remove a tag, so that keep applies to its version");
  untag->add_option("model", *model)->required();
  untag->add_option("name", *name)->required();
  actions[untag] = [&, model, name] { return RunUntag(connect, *model, *name); };

  CLI::App* rollback = app.add_subcommand("rollback", "Make an earlier version the newest");
  rollback->add_option("model", *model)->required();
  AddVersionOptions(*rollback, *version, "The version to go back to");
  rollback->add_flag("--json", json, "Print JSON");
  actions[rollback] = [&, model, version] { return RunRollback(connect, *model, *version, json); };

  const auto asked = std::make_shared<ReadersCommand>();
  CLI::App* readers =
      app.add_subcommand("readers", "List the version that each reader has applied");
  CLI::Option* of_model = readers->add_option("model", asked->model, "Default: all");
  CLI::Option* waits =
      readers->add_flag("--wait", asked->waits, "First wait until they have applied the newest")
          ->needs(of_model);
  readers->add_option("--count", asked->count, "How many to wait for; default all")
      ->check(CLI::Range(1, INT_MAX))
      ->needs(waits);
  readers->add_option("--timeout", asked->timeout)->capture_default_str()->needs(waits);
  readers->add_flag("--json", json, "Print JSON");
  actions[readers] = [&, asked] { return RunReaders(connect, *asked, json); };
}

void AddWeightCommands(CLI::App& app, const ConnectOptions& connect, bool& json, Actions& actions) {
  const auto upload = std::make_shared<PublishCommand>();
  CLI::App* publish = app.add_subcommand("publish", "Publish a checkpoint as a version of a model");
  publish->add_option("model", upload->model, "The name that readers ask for")->required();
  publish->add_option("checkpoint", upload->checkpoint, kCheckpoint)->required();
  publish->add_option("--version", upload->version, "Default: one more than the newest");
  publish->add_option("--keep", upload->keep, "How many versions stay; default the model's own")
      ->check(CLI::Range(1, INT_MAX));
  publish->add_flag("--take_over", upload->take_over,
                    "Fence the model's trainer, as a new run does");
  publish->add_option("--dtype", upload->dtype, "Cast the floating-point tensors");
  CLI::Option* raw =
      publish->add_flag("--raw", upload->raw, "Take its tensors as they are, as with no config");
  publish->add_option("--from", upload->from, "Its layout; default what it says, or hf")
      ->excludes(raw);
  publish->add_option("--config", upload->config, "Default: the config.json beside it")
      ->excludes(raw);
  actions[publish] = [&, upload] { return RunPublish(connect, *upload); };

  const auto download = std::make_shared<ExportCommand>();
  CLI::App* save =
      app.add_subcommand("export", "Write a version as a checkpoint")->footer(kLayouts);
  save->add_option("model", download->model)->required();
  save->add_option("folder", download->folder, "A new folder, for one file a rank")->required();
  AddVersionOptions(*save, download->version, "Default: the newest");
  CLI::Option* whole =
      save->add_flag("--raw", download->raw, "Write its tensors whole, under their own names");
  save->add_option("--to", download->to, "The layout; default hf, or with no config whole tensors")
      ->excludes(whole);
  save->add_option("--ignore", download->ignore, "Tensors to leave out, with * for any text")
      ->allow_extra_args(false);
  save->add_option("--config", download->config,
                   "Default: the \"config\" in the version's metadata");
  actions[save] = [&, download] { return RunExport(connect, *download); };

  const auto model = std::make_shared<std::string>();
  CLI::App* versions = app.add_subcommand("versions", "List the published versions");
  versions->add_option("model", *model, "Default: all");
  versions->add_flag("--json", json, "Print JSON");
  actions[versions] = [&, model] { return RunVersions(connect, *model, json); };

  const auto version = std::make_shared<std::optional<int64_t>>();
  CLI::App* drop = app.add_subcommand("drop", "Free a model's versions, on every node");
  drop->add_option("model", *model)->required();
  drop->add_option("--version", *version, "Default: all");
  drop->add_flag("--json", json, "Print JSON");
  actions[drop] = [&, model, version] { return RunDrop(connect, *model, *version, json); };
}

void AddBenchCommand(CLI::App& app, const ConnectOptions& connect, Actions& actions) {
  struct Arguments {
    BenchOptions options;
    std::string min_size = "1KiB";
    std::string max_size = "64MiB";
  };
  const auto given = std::make_shared<Arguments>();
  BenchOptions& options = given->options;
  CLI::App* bench =
      app.add_subcommand("bench", "Time collectives on a whole cluster, and kernels beside memcpy");
  bench->add_option("op", options.ops, absl::StrCat("Any of ", kBenchmarkNames, "; default all"));
  bench->add_option("--elements", options.elements, "Of a kernel's tensor, or of reshard's model")
      ->capture_default_str()
      ->check(CLI::Range(int64_t{2}, kMaxElements));
  bench->add_option("--min_size", given->min_size, "Of a collective's larger side")
      ->capture_default_str();
  bench->add_option("--size", given->max_size, "The largest, reached in steps of four times")
      ->capture_default_str();
  bench->add_option("--ranks_per_node", options.ranks_per_node, "For the collectives")
      ->capture_default_str()
      ->check(CLI::Range(1, 256));
  bench->add_flag("--gpus", options.on_gpus, "Give each of a node's ranks a GPU");
  bench->add_option("--repeats", options.repeats, "Timed runs of each case")
      ->capture_default_str()
      ->check(CLI::Range(1, 10'000));
  actions[bench] = [&, given]() -> absl::Status {
    FERRY_ASSIGN_OR_RETURN(options.min_bytes, ParseSize(given->min_size));
    FERRY_ASSIGN_OR_RETURN(options.max_bytes, ParseSize(given->max_size));
    if (options.min_bytes > 0 && options.max_bytes <= 1024 * kGiB)
      return RunBench(connect, options);
    return InvalidArgument("the sizes go from %s to %s; keep them from 1 byte to 1 TiB",
                           FormatSize(options.min_bytes), FormatSize(options.max_bytes));
  };
}

absl::Status Run(int argc, const char* const* argv) {
  CLI::App app("Talks to a Tensorferry daemon.", "ferry");
  app.fallthrough()->require_subcommand(1);
  app.set_version_flag("--version", absl::StrCat("ferry ", kVersion));

  ConnectOptions connect = {.start_daemon = false};
  std::string token_file;
  app.add_option("--address", connect.address, "unix:PATH or HOST:PORT")->envname("FERRY_ADDRESS");
  app.add_option("--token_file", token_file, "The token for HOST:PORT")
      ->envname("FERRY_TOKEN_FILE");
  app.add_option("--tls_ca", connect.tls.ca, "Trust this authority, and not the token's");
  app.add_option("--tls_cert", connect.tls.cert, "A certificate, if the daemon wants one");
  app.add_option("--tls_key", connect.tls.key, "Its private key");
  app.add_option("--namespace", connect.name_space, "Of the models");
  bool json = false;
  Actions actions;

  AddOperatorCommands(app, connect, json, actions);
  CLI::App* ca =
      app.add_subcommand("ca", "Print the certificate that a generated stub needs, for a token");
  actions[ca] = [&] { return PrintAuthority(token_file); };

  std::string from;
  std::string to;
  CLI::App* plan =
      app.add_subcommand("plan", "Plan a change of parallel layout")->require_subcommand(1);
  CLI::App* reshape = plan->add_subcommand("reshape", "List the files that each target rank reads");
  reshape->add_option("--from", from, "Source degrees, like pp=2,tp=2,dp=2")->required();
  reshape->add_option("--to", to, "Target degrees")->required();
  reshape->add_flag("--json", json, "Print the map, indexed [dp][pp][tp], as JSON");
  actions[reshape] = [&] { return RunPlanReshape(connect, from, to, json); };

  PlanTransferOptions dry_run;
  CLI::App* transfer =
      plan->add_subcommand("transfer", "Show what it costs to move a model between two layouts")
          ->footer(kLayouts);
  transfer->add_option("config", dry_run.config,
                       "For presets: a config.json, its folder, or a cached hub name");
  transfer->add_option("--from", dry_run.from, "The source's layout")->required();
  transfer->add_option("--to", dry_run.to, "The target's layout")->required();
  transfer->add_option("--ranks_per_node", dry_run.ranks_per_node, "In both layouts")
      ->capture_default_str()
      ->check(CLI::Range(1, kMaxRanks));
  transfer->add_flag("--colocated", dry_run.colocated, "Put the target on the source's nodes");
  transfer->add_option("--dtype", dry_run.dtype, "Of the weights; default the config's");
  transfer->add_flag("--json", json, "Print JSON, with every link and node");
  actions[transfer] = [&] { return RunPlanTransfer(dry_run, json); };

  ReshardCommand rewrite;
  CLI::App* reshard =
      app.add_subcommand("reshard", "Rewrite a checkpoint in another layout")->footer(kLayouts);
  reshard->add_option("input", rewrite.input, kCheckpoint)->required();
  reshard->add_option("output", rewrite.output, "A new folder, for one file a rank")->required();
  reshard->add_option("--from", rewrite.from, "The input's layout; default what it says, or hf");
  reshard->add_option("--to", rewrite.to, "The output's layout")->required();
  reshard->add_option("--config", rewrite.config, "Default: the config.json beside the input");
  reshard
      ->add_option("--ignore", rewrite.ignore,
                   "With a layout file: tensors to leave out, with * for any text")
      ->allow_extra_args(false);
  actions[reshard] = [&] { return RunReshard(rewrite); };

  AddWeightCommands(app, connect, json, actions);
  AddVersionCommands(app, connect, json, actions);

  std::string checkpoint;
  int trainer_rank = -1;
  CLI::App* demo =
      app.add_subcommand("demo", "Take weights through every operation, on two daemons");
  demo->add_option("checkpoint", checkpoint, "A .safetensors file; default generated weights");
  demo->add_option("--trainer_rank", trainer_rank)->group("");  // How the demo starts its trainers.
  actions[demo] = [&] {
    return trainer_rank < 0 ? RunDemo(checkpoint)
                            : RunDemoTrainer(connect, trainer_rank, checkpoint);
  };

  AddBenchCommand(app, connect, actions);

  app.footer(kExamples);  // Last, or the subcommands would inherit it.
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& shown) {
    app.exit(shown);
    return absl::OkStatus();
  } catch (const CLI::Error& error) {
    return ExplainParseError(app, error);
  }
  // bench goes on from a local daemon to the others.
  const bool may_use_tcp = !connect.address.starts_with("unix:") || app.got_subcommand("bench");
  if (!token_file.empty() && !connect.address.empty() && may_use_tcp) {
    FERRY_ASSIGN_OR_RETURN(connect.token, ReadTokenFile(token_file));
  }
  for (const auto& [command, action] : actions) {
    if (command->parsed()) FERRY_RETURN_IF_ERROR(action());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace ferry::cli

int main(int argc, char** argv) {
  const absl::Status status = ferry::cli::Run(argc, argv);
  if (status.ok()) return 0;
  absl::FPrintF(stderr, "ferry: %s\n", status.message());
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ? 2 : 1;
}
