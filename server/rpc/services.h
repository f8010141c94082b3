// The gRPC services. Each decodes a call, hands it to one function, and encodes the answer.
#pragma once

namespace ferry::server {

class Router;
struct Node;

void AddPlannerService(Router& router, Node& node);
void AddNodeService(Router& router, Node& node);
void AddPeerService(Router& router, Node& node);

// Clients, and the services whose calls belong to a client.
void AddClientServices(Router& router, Node& node);

}  // namespace ferry::server
