#pragma once

// The gRPC services. Each decodes a call, hands it to one function, and encodes the answer.
namespace ferry::server {

class Router;
struct Node;

// Clients, and the services whose calls belong to a client.
void AddClientServices(Router& router, Node& node);
// Node and Planner, which need no client.
void AddNodeServices(Router& router, Node& node);
void AddPeerService(Router& router, Node& node);

}  // namespace ferry::server
