// Runs the target $FERRY_FUZZ_TARGET. The last argument is its corpus, which is given the seeds.
#include <fstream>

#include "google/protobuf/stubs/logging.h"
#include "tests/fuzz/targets.h"

namespace {

bool (*run)(const std::string&) = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  google::protobuf::SetLogHandler(nullptr);
  const char* const name = std::getenv("FERRY_FUZZ_TARGET");
  for (const ferry::fuzz::Target& target : ferry::fuzz::AllTargets()) {
    if (name == nullptr) std::puts(target.name.c_str());
    if (name == nullptr || target.name != name) continue;
    run = target.run;
    for (int i = 0; const std::string& seed : target.seeds) {
      std::ofstream(std::string((*argv)[*argc - 1]) + "/seed-" + std::to_string(i++)) << seed;
    }
  }
  if (run == nullptr) std::exit(name == nullptr ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  run(std::string(data, size));
  return 0;
}
