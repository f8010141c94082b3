# Builds vLLM's AVX2 kernels from the csrc/ of its source release. TORCH is PyTorch's folder.
# oneDNN is left out, so linear layers use PyTorch's own.

NAMES := activation block_table cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu \
  fp8_quant input_batch layernorm mamba_cpu mla_decode pos_encoding sampling_kernels \
  spec_decode_utils topk_topp_exact torch_bindings utils
ifeq ($(wildcard csrc/cpu/cpu_isa.cpp),)
  # Older releases have fused experts only for AVX-512.
  NAMES := $(filter-out cpu_fused_moe,$(NAMES))
endif
SOURCES := $(wildcard $(NAMES:%=csrc/cpu/%.cpp) csrc/cpu/sgl-kernels/fla.cpp \
  csrc/moe/dynamic_4bit_int_moe_cpu.cpp)

CXXFLAGS := -std=gnu++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c -DNDEBUG -DVLLM_CPU_EXTENSION \
  -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C -Icsrc -Icsrc/cpu \
  -I$(TORCH)/include -I$(TORCH)/include/torch/csrc/api/include $(shell /usr/bin/python3-config --includes)

kernels.so: $(SOURCES:.cpp=.o)
	$(CXX) -shared -fopenmp -o $@ $^ -L$(TORCH)/lib -ltorch_cpu -lc10 -Wl,-rpath,$(TORCH)/lib

# Parsing PyTorch's headers would otherwise take most of the time.
torch.h.gch:
	echo '#include <torch/all.h>' >torch.h
	$(CXX) $(CXXFLAGS) -x c++-header torch.h

%.o: %.cpp torch.h.gch
	$(CXX) $(CXXFLAGS) -include torch.h -c $< -o $@
