// The parts of a diagnosis. Each adds its findings, and may block.
#pragma once

#include "core/text.h"
#include "server/node.h"

namespace ferry::server {

class Findings {
 public:
  void Ok(absl::string_view subject, absl::string_view detail) {
    Add(subject, v1::Diagnosis::LEVEL_OK, detail);
  }
  void Warn(absl::string_view subject, absl::string_view detail) {
    Add(subject, v1::Diagnosis::LEVEL_WARNING, detail);
  }
  void Problem(absl::string_view subject, absl::string_view detail) {
    Add(subject, v1::Diagnosis::LEVEL_PROBLEM, detail);
  }
  void Add(absl::string_view subject, v1::Diagnosis::Level level, absl::string_view detail) {
    v1::Diagnosis::Finding& finding = *diagnosis_.add_findings();
    finding.set_subject(std::string(subject));
    finding.set_level(level);
    finding.set_detail(Printable(detail, 2000));
  }

  const v1::Diagnosis& diagnosis() const { return diagnosis_; }

 private:
  v1::Diagnosis diagnosis_;
};

void ExamineHost(const NodeSetup& setup, const v1::NodeStatus& status, Findings& findings);
void ExamineNetwork(Node& node, const v1::NodeStatus& status, Findings& findings);

}  // namespace ferry::server
