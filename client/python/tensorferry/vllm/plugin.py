"""vLLM calls `register` in each of its processes. Nothing connects until a flag names "ferry"."""

import importlib.util
from typing import Any

NAME = "ferry"

# The worker's method that `Engines` calls through /collective_rpc.
WORKER_METHOD = "ferry_call"


def register() -> None:
    if importlib.util.find_spec("vllm.distributed.weight_transfer") is None:
        return  # This release cannot update its weights, and must still start.
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.v1.worker.worker_base import WorkerBase

    from tensorferry.vllm.loader import FerryLoader

    if hasattr(WorkerBase, WORKER_METHOD):
        return
    register_model_loader(NAME)(FerryLoader)
    WeightTransferEngineFactory.register_engine(
        NAME, "tensorferry.vllm.transfer_engine", "FerryTransferEngine"
    )
    # The transfer engine's own calls return nothing, and all but the first need a paused server.
    setattr(WorkerBase, WORKER_METHOD, _call)


def _call(worker: Any, request: str) -> dict[str, Any]:
    engine = getattr(worker, "weight_transfer_engine", None)
    if not hasattr(engine, "answer"):
        remedy = """start the server with --weight-transfer-config '{"backend": "ferry"}'"""
        return {"error": f"its weight transfer backend is not ferry; {remedy}", "kind": "Error"}
    return dict(worker.weight_transfer_engine.answer(worker.vllm_config, request))
