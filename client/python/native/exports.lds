/* PyTorch and grpcio bring their own protobuf and gRPC, which must not bind to ours. */
{
  global: PyInit__native;
  local: *;
};
