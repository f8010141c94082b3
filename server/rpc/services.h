// The gRPC services. Each decodes a call, hands it to one function, and encodes the answer.
#pragma once

namespace ferry::server {

class Router;

void AddPlannerService(Router& router);

}  // namespace ferry::server
