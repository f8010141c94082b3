#include "proto/node.grpc.pb.h"
#include "server/ops/diagnosis.h"
#include "server/ops/node.h"
#include "server/rpc/router.h"
#include "server/rpc/services.h"

namespace ferry::server {

void AddNodeService(Router& router, Node& node) {
  auto& service = router.AddService<v1::Node>();
  router.AddUnary(service, &v1::Node::AsyncService::RequestDiagnose,
                  [&node](const grpc::ServerContext&, const v1::DiagnoseRequest&,
                          Reply<v1::Diagnosis> reply) { Diagnose(node, std::move(reply)); });
  router.AddUnary(service, &v1::Node::AsyncService::RequestGetStatus,
                  [&node](const grpc::ServerContext&, const v1::GetStatusRequest&,
                          Reply<v1::NodeStatus> reply) { DescribeNode(node, std::move(reply)); });
}

}  // namespace ferry::server
