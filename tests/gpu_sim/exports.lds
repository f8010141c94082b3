{
  global: cu*; flagcx*; gpu_sim_count; gpu_sim_hooks; nccl*;
  local: *;
};
