#!/bin/sh
# Stands in for the command `vllm` on a machine with no GPU. It runs the vLLM in build/vllm, with
# the tests' platform plug-in, which has the missing CPU operators in plain torch.
root=$(dirname "$(realpath "$0")")/../..
export PYTHONPATH="$root/tests/engines/cpu"
export VLLM_PLUGINS="${VLLM_PLUGINS:+$VLLM_PLUGINS,}torch_cpu,torch_cpu_shims"
export VLLM_HOST_IP=127.0.0.1 VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_CPU_SIM_MULTI_NUMA=0
export VLLM_ENABLE_V1_MULTIPROCESSING=0 TORCHDYNAMO_DISABLE=1
exec "$root/build/vllm/bin/python" -m vllm.entrypoints.cli.main "$@" \
  --enforce-eager --max-num-seqs 8 --block-size 32 --kv-cache-memory-bytes 200000000
